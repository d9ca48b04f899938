//! As much HTTP/1.1 as the stub and the clients need.

use std::io::ErrorKind;
use std::mem::MaybeUninit;

use anyhow::{Context, ensure};
use bytes::{Buf, BytesMut};
use memchr::memmem;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const READ_BYTES: usize = 4096;

/// A request's or a reply's first line and headers, in lower case.
pub struct Head(String);

impl Head {
    /// A request's path, or a reply's status.
    pub fn subject(&self) -> &str {
        self.0.split(' ').nth(1).unwrap_or_default()
    }

    pub fn closes(&self) -> bool {
        self.header("connection") == Some("close")
    }

    pub fn framing(&self) -> anyhow::Result<Framing> {
        if self.header("transfer-encoding") == Some("chunked") {
            return Ok(Framing::Chunked);
        }
        let length = self.header("content-length").unwrap_or("0");
        Ok(Framing::Length(length.parse().context("a bad content-length")?))
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    }
}

/// What is left of a body.
pub enum Framing {
    Length(usize),
    Chunked,
}

pub struct Wire {
    socket: TcpStream,
    unread: BytesMut,
}

impl Wire {
    pub fn new(socket: TcpStream) -> anyhow::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { socket, unread: BytesMut::new() })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        Ok(self.socket.write_all(bytes).await?)
    }

    /// Whether the peer has hung up. It must not have sent anything more.
    pub fn is_closed(&self) -> bool {
        let peeked = SockRef::from(&self.socket).peek(&mut [MaybeUninit::uninit()]);
        !peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    pub async fn head(&mut self) -> anyhow::Result<Head> {
        let text = self.through(b"\r\n\r\n").await?;
        Ok(Head(str::from_utf8(&text)?.to_ascii_lowercase()))
    }

    /// The next piece of a body, or `None` at its proper end.
    pub async fn piece(&mut self, framing: &mut Framing) -> anyhow::Result<Option<BytesMut>> {
        let piece = match framing {
            Framing::Length(left) => self.exactly(std::mem::take(left)).await?,
            Framing::Chunked => {
                let line = self.through(b"\r\n").await?;
                let size = usize::from_str_radix(str::from_utf8(&line)?.trim(), 16)?;
                let mut chunk = self.exactly(size + 2).await?;
                chunk.truncate(size);
                chunk
            }
        };
        Ok(piece.has_remaining().then_some(piece))
    }

    pub async fn body(&mut self, head: &Head) -> anyhow::Result<BytesMut> {
        let (mut framing, mut body) = (head.framing()?, BytesMut::new());
        while let Some(piece) = self.piece(&mut framing).await? {
            body.unsplit(piece);
        }
        Ok(body)
    }

    async fn through(&mut self, ending: &[u8]) -> anyhow::Result<BytesMut> {
        loop {
            if let Some(start) = memmem::find(&self.unread, ending) {
                return Ok(self.unread.split_to(start + ending.len()));
            }
            self.read(READ_BYTES).await?;
        }
    }

    async fn exactly(&mut self, length: usize) -> anyhow::Result<BytesMut> {
        while self.unread.len() < length {
            self.read(READ_BYTES.max(length - self.unread.len())).await?;
        }
        Ok(self.unread.split_to(length))
    }

    async fn read(&mut self, room: usize) -> anyhow::Result<()> {
        self.unread.reserve(room);
        ensure!(self.socket.read_buf(&mut self.unread).await? > 0, "the connection closed");
        Ok(())
    }
}
