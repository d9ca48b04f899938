//! The log, on stderr, as text or as JSON.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use tailwise_config::LogFormat;
use tailwise_core::Record;
use tracing::{Event, Subscriber};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::fmt::format::{self, Format, Full, Json};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// A reader that stalls costs lines past this many, and never holds up a request.
const MAX_PENDING_LINES: usize = 8192;

static IS_JSON: AtomicBool = AtomicBool::new(false);

struct TextOrJson {
    text: Format<Full>,
    json: Format<Json>,
}

/// Dropping it writes the lines that are pending.
pub struct Log(#[expect(dead_code, reason = "it works when dropped")] WorkerGuard);

pub fn install() -> Log {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_PENDING_LINES);
    let (writer, guard) = builder.thread_name("log").finish(std::io::stderr());
    let plain = || format::format().with_target(false);
    let json = plain().json().flatten_event(true).with_current_span(false).with_span_list(false);
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .event_format(TextOrJson { text: plain(), json })
        .with_writer(writer)
        .init();
    Log(guard)
}

pub fn set_format(format: LogFormat) {
    IS_JSON.store(format == LogFormat::Json, Ordering::Relaxed);
}

pub(super) fn request_ended(record: &Record) {
    let milliseconds = |time: std::time::Duration| time.as_micros() as f64 / 1e3;
    tracing::info!(
        request = &*record.id,
        tenant = record.tenant.as_deref(),
        model = record.model.as_deref(),
        spilled_from = record.spilled_from.as_deref(),
        batch = record.batch.then_some(true),
        backend = record.backend.as_deref(),
        status = record.status,
        outcome = record.outcome.as_str(),
        error_code = record.error_code.as_deref(),
        verdict = record.verdict.as_str(),
        prompt_tokens = record.prompt_tokens.map(|count| count.tokens),
        output_tokens = record.output_tokens.map(|count| count.tokens),
        queued_ms = milliseconds(record.queued),
        ttft_ms = record.ttft.map(milliseconds),
        e2e_ms = milliseconds(record.e2e),
        "request ended"
    );
}

impl<S, N> FormatEvent<S, N> for TextOrJson
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        writer: format::Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if IS_JSON.load(Ordering::Relaxed) {
            self.json.format_event(context, writer, event)
        } else {
            self.text.format_event(context, writer, event)
        }
    }
}
