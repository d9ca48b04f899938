//! `tailwise batch`

use std::io::Write;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use tailwise_batch::{Batch, Settings};
use tailwise_config::Backend;
use tailwise_core::parse_duration;

use crate::serve::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// Requests in OpenAI's batch format, one on each line
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where the answers go; if it has some, only the other lines are sent
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The gateway's API
    #[arg(long, default_value = "http://127.0.0.1:8099")]
    url: String,
    /// The environment variable that holds the API key
    #[arg(long, value_name = "VARIABLE")]
    api_key_env: Option<String>,
    /// The most requests that are open at once
    #[arg(long, value_name = "N", default_value = "1024")]
    concurrency: NonZeroU16,
    /// How long to wait for one reply before sending its request again
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    timeout: Duration,
    /// How long to send requests again while none is answered
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    retry_for: Duration,
    /// Exit with 3 if a line's answer is an error
    #[arg(long)]
    strict: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { concurrency, timeout, retry_for, .. } = args;
    let url = args.url.parse().map_err(|why: String| {
        anyhow!("--url: {}", why.replace("as api_key", "with --api-key-env"))
    })?;
    let gateway = Backend::for_client(url, args.api_key_env.as_deref());
    let gateway = gateway.map_err(anyhow::Error::msg)?;
    let settings = Settings { gateway, concurrency, timeout, retry_for };
    let batch = Batch::open(&args.input, &args.out)?;
    let (summary, result) = runtime(None)?.block_on(batch.run(&settings));
    // The answers are in their file, so a closed stdout is no error.
    let _ = writeln!(std::io::stdout(), "{}: {summary}", args.out.display());
    result.map_err(|cause| anyhow!("{cause:#}\nRun it again for the lines that are left."))?;
    if args.strict && summary.failed > 0 { Err(crate::CheckFailed.into()) } else { Ok(()) }
}
