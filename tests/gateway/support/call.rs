//! A request that a mock has received, and the ways to answer it.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::Sender;
use std::time::Duration;

use serde_json::{Value, json};

use super::wire::{self, Head};

pub const ROLE: &str =
    "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
pub const FINISH: &str = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
pub const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":3}}\n\n";
pub const DONE: &str = "data: [DONE]\n\n";

pub fn delta(delta: Value) -> String {
    format!("data: {}\n\n", json!({"choices": [{"delta": delta}]}))
}

pub fn token(text: &str) -> String {
    delta(json!({"content": text}))
}

#[derive(Clone)]
pub struct Seen {
    /// Counts the mock's connections.
    pub connection: usize,
    pub head: Head,
    pub body: String,
    /// The body as it came, which may not be text.
    pub bytes: Vec<u8>,
}

impl Seen {
    pub fn path(&self) -> &str {
        &self.head.start[1]
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// Dropping it unanswered closes the connection.
pub struct Call {
    pub backend: &'static str,
    pub seen: Seen,
    pub(super) socket: TcpStream,
    /// Lets the connection go on to its next request.
    pub(super) answered: Sender<()>,
}

impl Call {
    /// A short success that reports no usage, and so teaches the gateway no false token count.
    pub fn ok(mut self) {
        if self.seen.body.contains("\"stream\":true") {
            self.begin(&token("Hi"));
            self.finish();
        } else {
            self.reply(200, r#"{"choices":[{"message":{"content":"Hi"},"finish_reason":"stop"}]}"#);
        }
    }

    pub fn reply(self, status: u16, body: &str) {
        self.reply_with("", status, body);
    }

    pub fn reply_with(mut self, header_lines: &str, status: u16, body: &str) {
        self.write(format!(
            "HTTP/1.1 {status} X\r\n{header_lines}content-type: application/json\r\n\
             content-length: {}\r\n\r\n{body}",
            body.len()
        ));
        let _ = self.answered.send(());
    }

    /// Sends a stream's headers and its first events.
    pub fn begin(&mut self, events: &str) {
        self.write("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n");
        self.send(events);
    }

    /// False once the gateway has hung up.
    pub fn send(&mut self, chunk: &str) -> bool {
        chunk.is_empty() || self.write(format!("{:x}\r\n{chunk}\r\n", chunk.len()))
    }

    pub fn finish(mut self) {
        self.write(format!("{:x}\r\n{FINISH}{DONE}\r\n0\r\n\r\n", FINISH.len() + DONE.len()));
        let _ = self.answered.send(());
    }

    /// Ends the HTTP body properly, whatever the events said.
    pub fn end(mut self) {
        self.write("0\r\n\r\n");
        let _ = self.answered.send(());
    }

    pub fn replay(mut self, events: &str) {
        self.begin(events);
        self.end();
    }

    pub fn hang_up(self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn reset(self) {
        socket2::SockRef::from(&self.socket).set_linger(Some(Duration::ZERO)).unwrap();
    }

    /// Says nothing more, and waits.
    pub fn is_dropped_by_gateway(&self) -> bool {
        wire::is_closed(&self.socket)
    }

    pub fn write(&mut self, text: impl AsRef<[u8]>) -> bool {
        self.socket.write_all(text.as_ref()).is_ok()
    }
}
