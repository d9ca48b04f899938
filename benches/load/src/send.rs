//! Like requests, in an open or a closed loop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::client::{Call, Client, REPLY_TIMEOUT, Reply, Target};
use crate::pace;

/// Past this an open loop waits, which counts as latency. A proxy may accept no more connections.
const MOST_OPEN: usize = 2000;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    call: Call,
    /// No request starts after this long
    #[arg(long)]
    seconds: f64,
    /// Nor after this many
    #[arg(long, default_value_t = 100_000_000)]
    requests: u64,
    /// An open loop, timed from when each request was due
    #[arg(long)]
    per_second: Option<u32>,
    /// Without a rate, each of so many clients sends as soon as it has its last reply
    #[arg(long, default_value_t = 32, conflicts_with = "per_second")]
    clients: usize,
}

struct Timing {
    ttft: Duration,
    worst_gap: Duration,
}

type Exchanges = JoinSet<anyhow::Result<Timing>>;

pub async fn run(options: Options) -> anyhow::Result<Value> {
    let client = Client::new(options.target);
    let (mut running, mut timings) = (Exchanges::new(), Vec::new());
    let start = Instant::now();
    if let Some(per_second) = options.per_second {
        let count = (options.seconds * f64::from(per_second)).ceil() as u64;
        let mut schedule = pace::schedule(count.min(options.requests), per_second);
        while let Some(due) = schedule.recv().await {
            if running.len() >= MOST_OPEN {
                timings.push(running.join_next().await.context("no requests")???);
            }
            running.spawn(exchange(client.clone(), options.call, due));
            while let Some(ended) = running.try_join_next() {
                timings.push(ended??);
            }
        }
    } else {
        let in_time = |_: &u64| start.elapsed().as_secs_f64() < options.seconds;
        for _ in (0..options.requests).take_while(in_time) {
            if running.len() >= options.clients {
                timings.push(running.join_next().await.context("no clients")???);
            }
            running.spawn(exchange(client.clone(), options.call, Instant::now()));
        }
    }
    while let Some(ended) = running.join_next().await {
        timings.push(ended??);
    }
    figures(timings, start.elapsed())
}

async fn exchange(client: Arc<Client>, call: Call, due: Instant) -> anyhow::Result<Timing> {
    let mut reply = Reply::default();
    let talk = async {
        let mut wire = client.connect(call).await?;
        wire.write(&client.request(call, "")).await?;
        reply.read(&mut wire, None).await?;
        client.release(wire, call, &reply);
        anyhow::Ok(())
    };
    timeout(REPLY_TIMEOUT, talk).await.context("no reply in time")??;
    ensure!(reply.is_whole_success(call), "a bad reply: {}", reply.summary());
    let ttft = reply.first_token_at.context("a reply without tokens")? - due;
    Ok(Timing { ttft, worst_gap: reply.worst_gap })
}

fn figures(mut timings: Vec<Timing>, elapsed: Duration) -> anyhow::Result<Value> {
    let worst_gap = timings.iter().map(|it| it.worst_gap).max().context("nothing was sent")?;
    timings.sort_unstable_by_key(|it| it.ttft);
    let ttft = |percent: usize| timings[(timings.len() * percent).div_ceil(100) - 1].ttft;
    Ok(json!({
        "requests": timings.len(),
        "seconds": elapsed.as_secs_f64(),
        "ttft_p50_s": ttft(50).as_secs_f64(),
        "ttft_p99_s": ttft(99).as_secs_f64(),
        "worst_gap_s": worst_gap.as_secs_f64(),
    }))
}
