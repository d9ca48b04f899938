//! Writes requests and reads their replies.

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
/// A numbered token is at most this many of a real tokenizer's.
const LIMIT_FACTOR: usize = 4;
const SHOWN_BYTES: usize = 300;

#[derive(clap::Args)]
pub struct Target {
    /// On 127.0.0.1. Given several, each connection picks one
    #[arg(long, required = true)]
    port: Vec<u16>,
    /// Each request carries one of `key-0`, `key-1` and so on
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub keys: u32,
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
    /// It goes to `/v1/completions`, and is no chat.
    #[arg(skip)]
    pub is_completion: bool,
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
        let Call { script, stream, reuse, is_completion } = call;
        let mut prompt = String::with_capacity(script.prompt_tokens * 5 + 128);
        lock(&self.prose).write(script.prompt_tokens, &mut prompt);
        let (path, field, closing) = match is_completion {
            true => ("completions", r#""prompt":"#, ""),
            false => ("chat/completions", r#""messages":[{"role":"user","content":"#, "}]"),
        };
        // A numbered reply stops by itself, so that a proxy which continues it need not count its
        // tokens as the stub does.
        let limit = script.output_tokens() * if script.tenant.is_some() { LIMIT_FACTOR } else { 1 };
        let opening =
            format!(r#"{{"model":"stub","max_tokens":{limit},"stream":{stream},{field}""#);
        let ending = format!(r#" {script}"{closing}}}"#);
        let head = format!(
            "POST /v1/{path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{}{headers}\
             authorization: Bearer key-{}\r\ncontent-type: application/json\r\n\
             content-length: {}\r\n\r\n",
            if reuse { "" } else { "connection: close\r\n" },
            script.tenant.unwrap_or_else(|| fastrand::usize(..self.target.keys as usize)),
            opening.len() + prompt.len() + ending.len(),
        );
        [head, opening, prompt, ending].concat().into_bytes()
    }

    pub async fn connect(&self, call: Call) -> anyhow::Result<Wire> {
        let idle = if call.reuse { lock(&self.idle).pop_front() } else { None };
        match idle {
            Some(wire) => Ok(wire),
            None => {
                let port = self.target.port[fastrand::usize(..self.target.port.len())];
                Wire::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?)
            }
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
        let is_numbered = call.script.tenant.is_some();
        let finish = if is_numbered { "stop" } else { "length" };
        self.status == 200
            && self.tokens == call.script.output_tokens()
            && (!is_numbered || self.is_in_order())
            && self.has(&format!(r#""finish_reason":"{finish}""#))
            && self.body.trim_ascii_end().ends_with(ending.as_bytes())
    }

    /// Whether its tokens are numbered from 0, with none missing or repeated.
    pub fn is_in_order(&self) -> bool {
        memmem::find_iter(&self.body, WORD).enumerate().all(|(nth, at)| {
            let digits = self.body[at + WORD.len()..].iter().take_while(|it| it.is_ascii_digit());
            digits.eq(nth.to_string().as_bytes())
        })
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

    pub fn has(&self, text: &str) -> bool {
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
