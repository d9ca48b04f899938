use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tailwise_emulator::model::Load;
use tailwise_emulator::{Emulator, Options, Profile};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

pub const VLLM: &str = "vllm-4090";
pub const LLAMACPP: &str = "llamacpp-4090";
pub const OLLAMA: &str = "ollama-l40s";
pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
pub const RESPONSES: &str = "/v1/responses";

/// Only ever reached by a test that is failing.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// One slot and a context of 128.
pub fn options(profile: &str, speed: f64) -> Options {
    let profile = Profile { slots: 1, context: 128, ..profile.parse().unwrap() };
    Options { model: "m".into(), speed, ..Options::new(profile) }
}

pub async fn start(options: Options) -> Emulator {
    Emulator::start(([127, 0, 0, 1], 0).into(), options).await.unwrap()
}

pub async fn fast(profile: &str) -> Emulator {
    start(options(profile, 1000.0)).await
}

/// An engine that has no profile of its own.
pub async fn fast_as(engine: &str) -> Emulator {
    let mut options = options(VLLM, 1000.0);
    options.profile.engine = engine.parse().unwrap();
    start(options).await
}

/// Its first step takes most of a day.
pub async fn frozen(profile: &str) -> Emulator {
    let mut options = options(profile, 0.001);
    (options.profile.base_ms, options.profile.max_waiting) = (60_000.0, 1);
    start(options).await
}

pub async fn wait_until(engine: &Emulator, condition: impl Fn(Load) -> bool) {
    let poll = async {
        while !condition(engine.load()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(TIMEOUT, poll).await.unwrap();
}

/// A chat of one user message, with more fields.
pub fn chat(text: &str, fields: Value) -> Value {
    let mut body = json!({"model": "m", "messages": [{"role": "user", "content": text}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// The same request in a form that chat, Messages and Responses all read.
pub fn any_api(text: &str, limit: u32, fields: Value) -> Value {
    let mut body = chat(text, fields);
    body["input"] = text.into();
    (body["max_tokens"], body["max_output_tokens"]) = (limit.into(), limit.into());
    body
}

pub struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// Ends when the server closes the socket.
    pub socket: JoinHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn open(engine: &Emulator) -> Self {
        let socket = TokioIo::new(TcpStream::connect(engine.address()).await.unwrap());
        let (sender, connection) = http1::handshake(socket).await.unwrap();
        Self { sender, socket: tokio::spawn(connection) }
    }

    /// The request is on its way when this returns; the inner future gives the reply's head.
    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        body: String,
    ) -> impl Future<Output = hyper::Result<Response<Incoming>>> + use<> {
        let request = Request::builder().method(method).uri(path).header("host", "localhost");
        self.sender.ready().await.unwrap();
        self.sender.send_request(request.body(body.into()).unwrap())
    }

    pub async fn exchange(&mut self, method: Method, path: &str, body: String) -> Reply {
        let (head, body) = self.send(method, path, body).await.await.unwrap().into_parts();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, text }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.socket.abort();
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub text: String,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    /// A stream of events that are each named for their type.
    pub fn events(&self) -> Vec<Value> {
        let parse = |event: &str| {
            let (name, data) =
                event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(data["type"], name);
            data
        };
        self.text.split_terminator("\n\n").map(parse).collect()
    }

    pub fn chunks(&self) -> Vec<Value> {
        let events = self.text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let parse = |event: &str| serde_json::from_str(event.strip_prefix("data: ")?).ok();
        events.map(|event| parse(event).unwrap()).collect()
    }
}

/// The strings at `pointer`, in those values that have one.
pub fn strings<'a>(values: &'a [Value], pointer: &str) -> Vec<&'a str> {
    values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

pub async fn get(engine: &Emulator, path: &str) -> Reply {
    Connection::open(engine).await.exchange(Method::GET, path, String::new()).await
}

pub async fn post(engine: &Emulator, path: &str, body: impl ToString) -> Reply {
    Connection::open(engine).await.exchange(Method::POST, path, body.to_string()).await
}
