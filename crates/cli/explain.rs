//! `tailwise explain`: why one request was slow, as the console shows it.

use std::io::Write;
use std::time::Duration;

use serde::Deserialize;
use tailwise_gateway::spoken;

use crate::admin::{Target, print_json};

/// In characters, so that a line fits in 80 columns.
const BAR_WIDTH: usize = 48;

#[derive(clap::Args)]
pub struct Args {
    /// The request's x-request-id
    id: String,
    /// Print the admin API's reply
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// The part of the admin API's reply that is printed.
#[derive(Deserialize)]
struct Request {
    id: String,
    state: String,
    arrived_at: i64,
    tenant: Option<String>,
    model: Option<String>,
    spilled_from: Option<String>,
    #[serde(default)]
    batch: bool,
    backend: Option<String>,
    outcome: Option<String>,
    error_code: Option<String>,
    verdict: Option<String>,
    why: Option<String>,
    why_slow: Option<String>,
    elapsed_ms: f64,
    waterfall: Vec<Stretch>,
}

#[derive(Deserialize)]
struct Stretch {
    phase: String,
    ms: f64,
}

pub fn run(Args { id, json, target }: Args) -> anyhow::Result<()> {
    let reply = target.connect()?.send("GET", &["requests", &id], "")?;
    if json {
        return print_json(&reply);
    }
    let (request, mut out) = (Request::deserialize(reply)?, std::io::stdout().lock());
    let sentence = request.why_slow.as_deref().unwrap_or(match request.verdict.as_deref() {
        _ if request.batch => "It is batch work, which waits for spare room and has no targets.",
        None => "It has not ended, and has missed no target so far.",
        Some("met") => "It met its targets.",
        Some(_) => "It does not count for or against the SLO.",
    });
    writeln!(out, "{sentence}\n")?;
    let mut start_ms = 0.0;
    for Stretch { phase, ms } in &request.waterfall {
        let column = |ms: f64| (ms / request.elapsed_ms * BAR_WIDTH as f64).round() as usize;
        let from = column(start_ms).min(BAR_WIDTH - 1);
        start_ms += ms;
        let bar = " ".repeat(from) + &"#".repeat(column(start_ms).saturating_sub(from).max(1));
        let time = spoken(Duration::try_from_secs_f64(ms / 1e3)?);
        writeln!(out, "{:<11} {time:>12}  |{bar:<BAR_WIDTH$}|", phase.replace('_', " "))?;
    }
    writeln!(out)?;
    for (name, value) in [
        ("request", Some(request.id)),
        ("arrived", Some(jiff::Timestamp::from_second(request.arrived_at)?.to_string())),
        ("tenant", request.tenant),
        ("model", request.model),
        ("asked for", request.spilled_from.map(|model| format!("{model}, which spilled it"))),
        ("backend", request.backend),
        ("why there", request.why),
        ("outcome", request.outcome.or(Some(request.state)).map(|it| it.replace('_', " "))),
        ("error", request.error_code),
    ] {
        value.map(|value| writeln!(out, "{name:<11} {value}")).transpose()?;
    }
    Ok(())
}
