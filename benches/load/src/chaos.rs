//! Mixed requests from clients that sometimes leave, and a tally of how each one ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::client::{Call, Client, Reply, Target};
use crate::pace;
use crate::script::Script;

const EXAMPLES: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Their `x-request-id`s count up from 0
    #[arg(long)]
    requests: u64,
    #[arg(long)]
    per_second: u32,
    /// While this many are open, the next request waits
    #[arg(long)]
    clients: usize,
    /// The share of requests that are abandoned
    #[arg(long, default_value_t = 0.05)]
    abort_share: f64,
    /// Between a reply's chunks
    #[arg(long)]
    max_gap_ms: usize,
    /// A client gives up after this long
    #[arg(long)]
    patience_s: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Whole,
    Abandoned,
    /// The tenant with `key-0`, which alone has a cap, was told that it is at it.
    Capped,
    EndedInErrorEvent,
    ErrorBeforeToken,
    /// Some token is missing or comes twice, however it ended.
    OutOfOrder,
    /// It outlasted the client's patience.
    Hung,
    /// Properly framed and free of errors, but not the reply that was asked for.
    LooksComplete,
    /// The connection broke after a token, with no error event.
    CutOff,
}

#[derive(Clone, Copy)]
enum Abort {
    WhileSending,
    After(Duration),
    AtToken(usize),
}

struct Outcome {
    id: u64,
    sent_whole: bool,
    ending: Ending,
    detail: Option<String>,
}

#[derive(Default)]
struct Tally {
    endings: BTreeMap<String, u64>,
    examples: BTreeMap<String, Vec<String>>,
    not_sent_whole: Vec<u64>,
    abandoned: Vec<u64>,
}

impl Tally {
    fn add(&mut self, Outcome { id, sent_whole, ending, detail }: Outcome) {
        *self.endings.entry(format!("{ending:?}")).or_default() += 1;
        if !sent_whole {
            self.not_sent_whole.push(id);
        } else if ending == Ending::Abandoned {
            self.abandoned.push(id);
        }
        if let Some(detail) = detail {
            let examples = self.examples.entry(format!("{ending:?}")).or_default();
            examples.push(format!("request {id}: {detail}"));
            examples.truncate(EXAMPLES);
        }
    }
}

pub async fn run(options: Options) -> anyhow::Result<Value> {
    let (keys, patience) = (options.target.keys, Duration::from_secs(options.patience_s));
    let client = Client::new(options.target);
    let (mut running, mut tally) = (JoinSet::new(), Tally::default());
    let mut schedule = pace::schedule(options.requests, options.per_second);
    for id in 0..options.requests {
        schedule.recv().await;
        while let Some(ended) = running.try_join_next() {
            tally.add(ended?);
        }
        if running.len() >= options.clients {
            tally.add(running.join_next().await.context("no clients")??);
        }
        let call = random_call(options.max_gap_ms, keys);
        let abort = (fastrand::f64() < options.abort_share).then(|| random_abort(call));
        running.spawn(exchange(client.clone(), id, call, abort, patience));
    }
    while let Some(ended) = running.join_next().await {
        tally.add(ended?);
    }
    let Tally { endings, examples, not_sent_whole, abandoned } = tally;
    Ok(json!({
        "endings": endings,
        "examples": examples,
        "not_sent_whole": not_sent_whole,
        "abandoned": abandoned,
    }))
}

fn random_call(max_gap_ms: usize, keys: u32) -> Call {
    let script = Script {
        prompt_tokens: if fastrand::u8(..100) == 0 { 8192 } else { fastrand::usize(16..512) },
        chunks: fastrand::usize(1..=6),
        chunk_tokens: fastrand::usize(1..=3),
        gap_ms: fastrand::usize(..=max_gap_ms),
        tenant: Some(fastrand::usize(..keys as usize)),
    };
    let (reuse, is_completion) = (fastrand::u8(..10) > 0, fastrand::u8(..5) == 0);
    Call { script, stream: fastrand::bool(), reuse, is_completion }
}

fn random_abort(call: Call) -> Abort {
    match fastrand::u8(..4) {
        0 => Abort::WhileSending,
        1 => Abort::After(Duration::ZERO),
        2 => Abort::After(Duration::from_millis(fastrand::u64(1..20))),
        _ => Abort::AtToken(fastrand::usize(1..=call.script.output_tokens())),
    }
}

async fn exchange(
    client: Arc<Client>,
    id: u64,
    call: Call,
    abort: Option<Abort>,
    patience: Duration,
) -> Outcome {
    let (mut reply, mut sent_whole) = (Reply::default(), false);
    let stay = async {
        let request = client.request(call, &format!("x-request-id: {id}\r\n"));
        let mut wire = client.connect(call).await?;
        if let Some(Abort::WhileSending) = abort {
            return wire.write(&request[..fastrand::usize(1..request.len())]).await.map(|()| false);
        }
        wire.write(&request).await?;
        sent_whole = true;
        let (time_limit, enough) = match abort {
            Some(Abort::After(Duration::ZERO)) => return Ok(false),
            Some(Abort::After(time_limit)) => (time_limit, None),
            Some(Abort::AtToken(token)) => (Duration::MAX, Some(token)),
            _ => (Duration::MAX, None),
        };
        let Ok(read) = timeout(time_limit, reply.read(&mut wire, enough)).await else {
            return Ok(false);
        };
        read?;
        client.release(wire, call, &reply);
        Ok(enough.is_none_or(|enough| reply.tokens < enough))
    };
    let (ending, stayed) = match timeout(patience, stay).await {
        Ok(stayed) => (judge(call, &reply, &stayed), stayed),
        Err(_) => (Ending::Hung, Ok(true)),
    };
    let detail = (ending > Ending::Capped).then(|| match stayed {
        Ok(_) => reply.summary(),
        Err(error) => format!("{error:#}; {}", reply.summary()),
    });
    Outcome { id, sent_whole, ending, detail }
}

/// `stayed` is whether the client read to the reply's end, or why it could not.
fn judge(call: Call, reply: &Reply, stayed: &anyhow::Result<bool>) -> Ending {
    let told_of_error = reply.status != 200 || reply.ends_in_error_event();
    let is_capped = call.script.tenant == Some(0) && reply.has("concurrency_limit_exceeded");
    match stayed {
        _ if !reply.is_in_order() => Ending::OutOfOrder,
        Ok(false) => Ending::Abandoned,
        Ok(true) if reply.status == 429 && is_capped => Ending::Capped,
        Ok(true) if reply.is_whole_success(call) => Ending::Whole,
        Ok(true) if !told_of_error => Ending::LooksComplete,
        _ if reply.tokens == 0 => Ending::ErrorBeforeToken,
        _ if told_of_error => Ending::EndedInErrorEvent,
        _ => Ending::CutOff,
    }
}
