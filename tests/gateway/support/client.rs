use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use serde_json::Value;

use super::PATIENCE;
use super::wire::{self, Head, Wire};

#[derive(Clone)]
pub struct Request {
    target: String,
    headers: String,
    pub body: String,
}

impl Request {
    pub fn new(method: &str, path: &str) -> Self {
        Self { target: format!("{method} {path}"), headers: String::new(), body: String::new() }
    }

    pub fn get(path: &str) -> Self {
        Self::new("GET", path)
    }

    pub fn post(path: &str, body: impl ToString) -> Self {
        Self { body: body.to_string(), ..Self::new("POST", path) }
    }

    /// Sets a member of the JSON body.
    pub fn with(self, key: &str, value: impl Into<Value>) -> Self {
        let mut json: Value = serde_json::from_str(&self.body).unwrap();
        json[key] = value.into();
        Self { body: json.to_string(), ..self }
    }

    pub fn key(self, key: &str) -> Self {
        self.header("authorization", &format!("Bearer {key}"))
    }

    /// Adds the key to a change that has none.
    pub fn or_key(self, key: Option<String>) -> Self {
        let has_key = ["authorization:", "x-api-key:"].iter().any(|it| self.headers.contains(it));
        match key.filter(|_| !has_key && !self.target.starts_with("GET ")) {
            Some(key) => self.key(&key),
            None => self,
        }
    }

    /// `name` is in lower case.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

/// One connection. Dropping it hangs up.
pub struct Client {
    wire: Wire,
    head: Option<Head>,
    body: String,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let wire = wire::wire(TcpStream::connect(address).unwrap());
        Self { wire, head: None, body: String::new() }
    }

    pub fn send(mut self, request: &Request) -> Self {
        let Request { target, mut headers, body } = request.clone();
        if !headers.contains("host:") {
            headers += &format!("host: {}\r\n", self.wire.get_ref().peer_addr().unwrap());
        }
        if !headers.contains("content-length:") && !headers.contains("transfer-encoding:") {
            headers += &format!("content-length: {}\r\n", body.len());
        }
        self.write(&format!("{target} HTTP/1.1\r\n{headers}\r\n{body}"));
        self
    }

    pub fn write(&mut self, text: &str) {
        self.wire.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// False once the server has hung up.
    pub fn try_write(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.wire.get_mut().write_all(bytes.as_ref()).is_ok()
    }

    pub fn head(&mut self) -> &Head {
        self.head.get_or_insert_with(|| Head::read(&mut self.wire).unwrap())
    }

    pub fn read_until(&mut self, part: &str) {
        self.head();
        // Keep-alives would put off the socket's own timeout for ever.
        let deadline = Instant::now() + PATIENCE;
        while !self.body.contains(part) {
            assert!(Instant::now() < deadline, "no {part:?} in:\n{}", self.body);
            assert!(self.read_chunk().unwrap(), "it ended without {part:?}:\n{}", self.body);
        }
    }

    pub fn finish(&mut self) -> Reply {
        self.try_finish().unwrap()
    }

    /// Fails if the connection breaks before the reply's end.
    pub fn try_finish(&mut self) -> io::Result<Reply> {
        let head = self.head.take().map_or_else(|| Head::read(&mut self.wire), Ok)?;
        match head.header("transfer-encoding") {
            Some(_) => while self.read_chunk()? {},
            None => self.body = String::from_utf8(head.read_sized_body(&mut self.wire)?).unwrap(),
        }
        let status = head.start[1].parse().unwrap();
        Ok(Reply { status, head, body: std::mem::take(&mut self.body) })
    }

    pub fn has_heard_nothing(&self) -> bool {
        let socket = self.wire.get_ref();
        socket.set_nonblocking(true).unwrap();
        let peeked = socket.peek(&mut [0]);
        socket.set_nonblocking(false).unwrap();
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    pub fn is_dropped_by_server(&mut self) -> bool {
        wire::is_closed(&mut self.wire)
    }

    fn read_chunk(&mut self) -> io::Result<bool> {
        let chunk = wire::read_chunk(&mut self.wire)?;
        self.body += &chunk;
        Ok(!chunk.is_empty())
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: Head,
    pub body: String,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// Checks that it is a whole success, and names the backend.
    #[track_caller]
    pub fn served_by(&self) -> String {
        assert_eq!(self.status, 200, "{self:?}");
        assert!(!self.body.starts_with("data:") || self.body.ends_with(super::DONE), "{self:?}");
        self.head.header("x-tailwise-backend").unwrap().to_owned()
    }

    /// Checks all that the gateway promises of an error of its own.
    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str) {
        assert_eq!(self.status, status, "{self:?}");
        let error = &self.json()["error"];
        assert_eq!(error["code"], code, "{self:?}");
        assert!(error["message"].is_string() && error["type"].is_string(), "{self:?}");
        assert_eq!(self.head.header("content-type"), Some("application/json"));
        assert!(self.head.header("x-request-id").is_some(), "{self:?}");
        let retry_after = self.head.header("retry-after").map(|it| it.parse::<u32>().unwrap());
        assert_eq!(
            retry_after.is_some_and(|seconds| seconds > 0),
            [429, 503].contains(&status),
            "{self:?}"
        );
    }

    /// The error that a stream ends in.
    #[track_caller]
    pub fn error_event(&self) -> Value {
        assert!(self.status == 200 && !self.body.contains("[DONE]"), "{self:?}");
        let last = self.body.strip_suffix("\n\n").unwrap().rsplit("\n\n").next().unwrap();
        let event: Value = serde_json::from_str(last.strip_prefix("data: ").unwrap()).unwrap();
        assert!(event["error"].is_object(), "{self:?}");
        event["error"].clone()
    }
}
