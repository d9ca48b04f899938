//! A request's record as spans, in OTLP's JSON and with the GenAI conventions' names.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tailwise_core::{Endpoint, Outcome, Record, TokenCount};

use super::Trace;

const INTERNAL: u8 = 1;
const SERVER: u8 = 2;
const STATUS_ERROR: u8 = 2;

pub(super) fn export(service: &str, batch: &[(Trace, Record)]) -> Value {
    let spans: Vec<_> = batch.iter().flat_map(|(trace, record)| spans(trace, record)).collect();
    let version = env!("CARGO_PKG_VERSION");
    let resource = [("service.name", text(service)), ("service.version", text(version))];
    json!({"resourceSpans": [{
        "resource": {"attributes": attributes(resource)},
        "scopeSpans": [{"scope": {"name": "tailwise", "version": version}, "spans": spans}],
    }]})
}

fn spans(trace: &Trace, record: &Record) -> Vec<Value> {
    let arrived = record.arrived_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let span = |name: &str, id: u64, parent: Option<u64>, from: Duration, to: Duration| {
        json!({
            "traceId": format!("{:032x}", trace.id),
            "spanId": format!("{id:016x}"),
            "parentSpanId": parent.map_or_else(String::new, |it| format!("{it:016x}")),
            "name": name,
            "kind": if id == trace.span { SERVER } else { INTERNAL },
            "startTimeUnixNano": (arrived + from).as_nanos().to_string(),
            "endTimeUnixNano": (arrived + to.max(from)).as_nanos().to_string(),
        })
    };
    let name = format!("{} {}", operation(record), record.model.as_deref().unwrap_or_default());
    let mut root = span(name.trim_end(), trace.span, trace.parent, Duration::ZERO, record.e2e);
    root["attributes"] = describe(record);
    if has_failed(record) {
        root["status"] = json!({"code": STATUS_ERROR});
    }
    let (sent, end) = (record.dispatched_after, Some(record.e2e));
    // The record of a resumed stream does not say when it was first sent.
    let queued_from = (record.model.is_some() && record.resumes == 0).then_some(Duration::ZERO);
    let phases = [
        ("queue", queued_from, sent.or(end)),
        ("prefill", sent, record.ttft),
        ("decode", record.ttft, end),
        // Without a first token, the two cannot be told apart.
        ("generate", sent.filter(|_| record.ttft.is_none()), end),
    ];
    let phases = phases.into_iter().filter_map(|(name, from, to)| {
        Some(span(name, fastrand::u64(1..), Some(trace.span), from?, to?))
    });
    [root].into_iter().chain(phases).collect()
}

fn describe(record: &Record) -> Value {
    let reported = |count: Option<TokenCount>| number(count.filter(|it| !it.estimated)?.tokens);
    let name = |name: &Option<std::sync::Arc<str>>| text(name.as_deref()?);
    let finish_reasons =
        record.finish_reason.map(|it| json!({"arrayValue": {"values": [text(it.as_str())]}}));
    let error = record.error_code.as_deref().unwrap_or(record.outcome.as_str());
    attributes([
        ("gen_ai.operation.name", text(operation(record))),
        ("gen_ai.provider.name", record.engine.and_then(|it| text(it.as_str()))),
        ("gen_ai.request.model", name(&record.model)),
        ("gen_ai.response.finish_reasons", finish_reasons),
        ("gen_ai.usage.input_tokens", reported(record.prompt_tokens)),
        ("gen_ai.usage.cache_read.input_tokens", record.cached_tokens.and_then(number)),
        ("gen_ai.usage.output_tokens", reported(record.output_tokens)),
        ("http.route", text(record.endpoint.path())),
        ("http.response.status_code", record.status.and_then(|it| number(it.into()))),
        ("error.type", text(error).filter(|_| has_failed(record))),
        ("tailwise.request_id", text(&record.id)),
        ("tailwise.tenant", name(&record.tenant)),
        ("tailwise.backend", name(&record.backend)),
        ("tailwise.spilled_from", name(&record.spilled_from)),
        ("tailwise.batch", record.batch.then(|| json!({"boolValue": true}))),
        ("tailwise.arm", name(&record.arm)),
        ("tailwise.attempts", number(record.attempts)),
        ("tailwise.resumes", number(record.resumes).filter(|_| record.resumes > 0)),
        ("tailwise.outcome", text(record.outcome.as_str())),
        ("tailwise.slo", text(record.verdict.as_str())),
    ])
}

fn operation(record: &Record) -> &'static str {
    match record.endpoint {
        Endpoint::Completions => "text_completion",
        endpoint if endpoint.converses() => "chat",
        endpoint => endpoint.as_str(),
    }
}

/// A client's fault is no error of a server's span.
fn has_failed(record: &Record) -> bool {
    record.outcome == Outcome::Error || record.status.is_some_and(|status| status >= 500)
}

fn attributes<const N: usize>(pairs: [(&str, Option<Value>); N]) -> Value {
    let known =
        pairs.into_iter().filter_map(|(key, value)| Some(json!({"key": key, "value": value?})));
    known.collect()
}

fn text(text: &str) -> Option<Value> {
    Some(json!({"stringValue": text}))
}

fn number(number: u32) -> Option<Value> {
    Some(json!({"intValue": number.to_string()}))
}
