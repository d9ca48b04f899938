//! Many streams that stay open, for measuring the memory of each.

use anyhow::{Context, ensure};
use serde_json::json;
use tokio::time::timeout;

use crate::client::{Call, Client, REPLY_TIMEOUT, Reply, Target};
use crate::script::Script;

const CALL: Call = Call {
    script: Script {
        prompt_tokens: 256,
        chunks: 2,
        chunk_tokens: 1,
        gap_ms: 600_000,
        tenant: None,
    },
    stream: true,
    reuse: false,
    is_completion: false,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    streams: usize,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = Client::new(options.target);
    let mut open = Vec::new();
    while open.len() < options.streams {
        let (mut wire, mut reply) = (client.connect(CALL).await?, Reply::default());
        wire.write(&client.request(CALL, "")).await?;
        timeout(REPLY_TIMEOUT, reply.read(&mut wire, Some(1)))
            .await
            .with_context(|| format!("no token with {} streams open", open.len()))??;
        ensure!(reply.tokens == 1, "with {} streams open: {}", open.len(), reply.summary());
        open.push(wire);
    }
    println!("{}", json!({ "streams": open.len() }));
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(())
}
