//! Writes chat requests and reads their replies.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use memchr::memmem;
use tokio::net::TcpStream;

use crate::prose::Prose;
use crate::script::{Script, WORD};
use crate::wire::Wire;

pub const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const SHOWN_BYTES: usize = 300;

#[derive(Clone, Copy, clap::Args)]
pub struct Target {
    /// On 127.0.0.1
    #[arg(long)]
    port: u16,
    /// Each request carries one of `key-0`, `key-1` and so on
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    keys: u32,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Call {
    #[command(flatten)]
    pub script: Script,
    #[arg(long)]
    pub stream: bool,
    /// Keeps the connection for a later request
    #[arg(long)]
    pub reuse: bool,
}

pub struct Client {
    target: Target,
    prose: Mutex<Prose>,
    /// Taken in turn, so that none idles until the server closes it.
    idle: Mutex<VecDeque<Wire>>,
}

impl Client {
    pub fn new(target: Target) -> Arc<Self> {
        Arc::new(Self { target, prose: Mutex::new(Prose::new()), idle: Mutex::default() })
    }

    /// `headers` are whole lines.
    pub fn request(&self, call: Call, headers: &str) -> Vec<u8> {
        let Call { script, stream, reuse } = call;
        let mut prompt = String::with_capacity(script.prompt_tokens * 5 + 128);
        lock(&self.prose).write(script.prompt_tokens, &mut prompt);
        let opening = format!(
            r#"{{"model":"stub","max_tokens":{},"stream":{stream},"messages":[{{"role":"user","content":""#,
            script.output_tokens()
        );
        let ending = format!(r#" {script}"}}]}}"#);
        let head = format!(
            "POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\n{}{headers}\
             authorization: Bearer key-{}\r\ncontent-type: application/json\r\n\
             content-length: {}\r\n\r\n",
            if reuse { "" } else { "connection: close\r\n" },
            fastrand::u32(..self.target.keys),
            opening.len() + prompt.len() + ending.len(),
        );
        [head, opening, prompt, ending].concat().into_bytes()
    }

    pub async fn connect(&self, call: Call) -> anyhow::Result<Wire> {
        let idle = if call.reuse { lock(&self.idle).pop_front() } else { None };
        match idle {
            Some(wire) => Ok(wire),
            None => Wire::new(TcpStream::connect((Ipv4Addr::LOCALHOST, self.target.port)).await?),
        }
    }

    pub fn release(&self, wire: Wire, call: Call, reply: &Reply) {
        if call.reuse && reply.leaves_connection_open {
            lock(&self.idle).push_back(wire);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As much of a reply as has come.
#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub tokens: usize,
    pub first_token_at: Option<Instant>,
    pub worst_gap: Duration,
    last_token_at: Option<Instant>,
    body: Vec<u8>,
    leaves_connection_open: bool,
}

impl Reply {
    /// Reads to the end, or until there are `enough` tokens.
    pub async fn read(&mut self, wire: &mut Wire, enough: Option<usize>) -> anyhow::Result<()> {
        let head = wire.head().await?;
        self.status = head.subject().parse()?;
        let mut framing = head.framing()?;
        while let Some(piece) = wire.piece(&mut framing).await? {
            self.add(&piece);
            if enough.is_some_and(|enough| self.tokens >= enough) {
                return Ok(());
            }
        }
        self.leaves_connection_open = !head.closes();
        Ok(())
    }

    pub fn is_whole_success(&self, call: Call) -> bool {
        let ending = if call.stream { "data: [DONE]" } else { "}" };
        self.status == 200
            && self.tokens == call.script.output_tokens()
            && self.has(r#""finish_reason":"length""#)
            && self.body.trim_ascii_end().ends_with(ending.as_bytes())
    }

    pub fn ends_in_error_event(&self) -> bool {
        let events = self.body.trim_ascii_end();
        let last = &events[memmem::rfind(events, b"\n\n").map_or(0, |end| end + 2)..];
        let json = last.strip_prefix(b"data: ").unwrap_or_default();
        let event = serde_json::from_slice::<serde_json::Value>(json).unwrap_or_default();
        event.get("error").is_some() && !self.has("[DONE]")
    }

    pub fn summary(&self) -> String {
        let tail =
            String::from_utf8_lossy(&self.body[self.body.len().saturating_sub(SHOWN_BYTES)..]);
        format!("status {}, {} tokens, ending {tail:?}", self.status, self.tokens)
    }

    fn has(&self, text: &str) -> bool {
        memmem::rfind(&self.body, text.as_bytes()).is_some()
    }

    fn add(&mut self, piece: &[u8]) {
        // A token may straddle two pieces.
        let unsearched = self.body.len().saturating_sub(WORD.len() - 1);
        self.body.extend_from_slice(piece);
        let tokens = memmem::find_iter(&self.body[unsearched..], WORD).count();
        if tokens > 0 {
            let now = Instant::now();
            self.tokens += tokens;
            self.first_token_at.get_or_insert(now);
            self.worst_gap = self.worst_gap.max(now - self.last_token_at.unwrap_or(now));
            self.last_token_at = Some(now);
        }
    }
}
