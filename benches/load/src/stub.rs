//! An engine that does no work, and passes for vLLM. After SIGUSR1 it answers no more POSTs, while
//! its probes still pass.

use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::generation::Generation;
use crate::wire::Wire;

const BACKLOG: u32 = 4096;
const MODELS: &str = r#"{"object":"list","data":[{"id":"stub","object":"model","created":1,"owned_by":"vllm","max_model_len":100000000}]}"#;
const FACTS: &str = r#"{"version":"0.11.0","model_path":"stub","served_model_name":"stub"}"#;
const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

#[derive(clap::Args)]
pub struct Options {
    #[arg(required = true)]
    ports: Vec<u16>,
    /// Appends a line for each numbered reply that its client waited for: when it began and ended,
    /// in microseconds since 1970, and its tenant
    #[arg(long)]
    log: Option<PathBuf>,
}

struct Stub {
    log: Option<File>,
    is_hung: AtomicBool,
}

pub async fn serve(Options { ports, log }: Options) -> anyhow::Result<()> {
    let log = log.map(|path| File::options().append(true).create(true).open(path)).transpose()?;
    let stub = Arc::new(Stub { log, is_hung: AtomicBool::new(false) });
    let (mut hangs, mut listeners) = (signal(SignalKind::user_defined1())?, JoinSet::new());
    for port in ports {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
        listeners.spawn(accept(socket.listen(BACKLOG)?, stub.clone()));
    }
    loop {
        tokio::select! {
            _ = hangs.recv() => stub.is_hung.store(true, Ordering::Relaxed),
            Some(ended) = listeners.join_next() => return ended?,
        }
    }
}

async fn accept(listener: TcpListener, stub: Arc<Stub>) -> anyhow::Result<()> {
    loop {
        let ((socket, _), stub) = (listener.accept().await?, stub.clone());
        tokio::spawn(async move { converse(Wire::new(socket)?, &stub).await });
    }
}

async fn converse(mut wire: Wire, stub: &Stub) -> anyhow::Result<()> {
    loop {
        let head = wire.head().await?;
        let body = wire.body(&head).await?;
        match head.subject() {
            path @ ("/v1/chat/completions" | "/v1/completions") => {
                if stub.is_hung.load(Ordering::Relaxed) {
                    // No other request comes, so this ends when the client hangs up.
                    return wire.head().await.map(drop);
                }
                match Generation::of(&body, path != "/v1/completions") {
                    Ok(generation) => generate(&mut wire, &generation, stub).await?,
                    Err(why) => {
                        let error = format!(r#"{{"error":{{"message":"{why}"}}}}"#);
                        page(&mut wire, "400 Bad Request", &error).await?;
                    }
                }
            }
            "/v1/models" => page(&mut wire, "200 OK", MODELS).await?,
            "/health" | "/version" | "/get_server_info" | "/get_model_info" => {
                page(&mut wire, "200 OK", FACTS).await?;
            }
            _ => page(&mut wire, "404 Not Found", "{}").await?,
        }
        if head.closes() {
            return Ok(());
        }
    }
}

async fn page(wire: &mut Wire, status: &str, json: &str) -> anyhow::Result<()> {
    let length = json.len();
    let reply = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{json}"
    );
    wire.write(reply.as_bytes()).await
}

/// With no gap, a whole stream is one write.
async fn generate(wire: &mut Wire, generation: &Generation, stub: &Stub) -> anyhow::Result<()> {
    let (script, began) = (generation.script, UNIX_EPOCH.elapsed()?);
    let gap = Duration::from_millis(script.gap_ms as u64);
    let mut unsent = String::new();
    if generation.streams {
        unsent += STREAM_HEAD;
        for (index, event) in generation.text_events().enumerate() {
            if index > 0 && !gap.is_zero() {
                wire.write(std::mem::take(&mut unsent).as_bytes()).await?;
                sleep(gap).await;
            }
            unsent += &event;
        }
    } else if !gap.is_zero() {
        sleep(gap * script.chunks.saturating_sub(1) as u32).await;
    }
    // A proxy that has neither hung up nor had the reply's end must still be holding a slot.
    let ended = UNIX_EPOCH.elapsed()?;
    if let Some((mut log, tenant)) = stub.log.as_ref().zip(script.tenant)
        && !wire.is_closed()
    {
        log.write_all(
            format!("{} {} {tenant}\n", began.as_micros(), ended.as_micros()).as_bytes(),
        )?;
    }
    match generation.streams {
        true => wire.write((unsent + &generation.ending()).as_bytes()).await,
        false => page(wire, "200 OK", &generation.whole()).await,
    }
}
