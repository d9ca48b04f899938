//! Watches a connection's bytes and requests: for a client that does nothing, that has left, or
//! that makes the gateway hold an unfinished head.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::connections::Connection;

/// A request's line and headers together. It is twice nginx's default, and leaves room for long
/// tokens and a browser's cookies.
pub(super) const MAX_HEAD_BYTES: u32 = 64 << 10;
/// The most that can be unparsed: a head, and beneath it a TLS handshake of up to as much.
const MAX_UNPARSED_BYTES: u64 = 2 * MAX_HEAD_BYTES as u64;
/// What an HTTP/2 stream holds while its refusal is delayed.
const REQUEST_BYTES: u64 = 4 << 10;
/// How often in each timeout a connection is checked, so it is closed at most a quarter late.
const CHECKS: u32 = 4;
/// A shorter write may be only the answer to an HTTP/2 ping.
const LEAST_PROGRESS: usize = 64;

pub(super) struct Activity {
    pub connection: Arc<Connection>,
    requests: AtomicU32,
    /// Read since the last request began, and not part of a tenant's request.
    unparsed: AtomicU64,
    /// Since the last check. Bytes from the client do not count, or a trickle of them would keep it open.
    has_progressed: AtomicBool,
    is_blocked: AtomicBool,
    is_http2: AtomicBool,
}

/// One request, from its headers to the end of its reply.
pub(super) struct Open(Arc<Activity>);

pub(super) struct Tracked {
    socket: TcpStream,
    activity: Arc<Activity>,
    has_read_to_end: bool,
}

impl Activity {
    pub fn of(connection: Arc<Connection>) -> Arc<Self> {
        Arc::new(Self {
            connection,
            requests: AtomicU32::new(0),
            unparsed: AtomicU64::new(0),
            has_progressed: AtomicBool::new(false),
            is_blocked: AtomicBool::new(false),
            is_http2: AtomicBool::new(false),
        })
    }

    pub fn open(self: &Arc<Self>, is_http2: bool) -> Open {
        let others = self.requests.fetch_add(1, Relaxed);
        self.is_http2.store(is_http2, Relaxed);
        let head = self.unparsed.swap(0, Relaxed).min(MAX_UNPARSED_BYTES);
        if self.connection.has_key() {
            self.connection.release();
        } else {
            self.connection.hold(head + u64::from(others) * REQUEST_BYTES);
        }
        Open(self.clone())
    }

    /// False until its first request.
    pub fn is_http2(&self) -> bool {
        self.is_http2.load(Relaxed)
    }

    /// Resolves once the client has kept the connection waiting for `timeout`.
    pub async fn stalled(&self, timeout: Duration) {
        self.quiet_for(timeout, || !self.has_requests() || self.is_blocked.load(Relaxed)).await;
    }

    /// Resolves once there has been nothing to send for `time`.
    pub async fn idle_for(&self, time: Duration) {
        self.quiet_for(time, || !self.has_requests() && !self.is_blocked.load(Relaxed)).await;
    }

    async fn quiet_for(&self, time: Duration, counts: impl Fn() -> bool) {
        let mut quiet_checks = 0;
        while quiet_checks < CHECKS {
            tokio::time::sleep(time / CHECKS).await;
            let is_quiet = !self.has_progressed.swap(false, Relaxed) && counts();
            quiet_checks = if is_quiet { quiet_checks + 1 } else { 0 };
        }
    }

    fn has_requests(&self) -> bool {
        self.requests.load(Relaxed) > 0
    }

    /// A tenant's body is counted by its request.
    fn is_between_requests(&self) -> bool {
        !self.has_requests() || !self.connection.has_key()
    }

    fn note(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.is_blocked.store(written.is_pending(), Relaxed);
        if let Poll::Ready(Ok(LEAST_PROGRESS..)) = written {
            self.has_progressed.store(true, Relaxed);
        }
        written
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.has_progressed.store(true, Relaxed);
        self.0.requests.fetch_sub(1, Relaxed);
    }
}

impl Tracked {
    pub fn new(socket: TcpStream, activity: Arc<Activity>) -> Self {
        Self { socket, activity, has_read_to_end: false }
    }

    /// While it has bytes after a request, even a stray CRLF, hyper stops reading, and so would
    /// not see the client leave.
    fn has_left_unnoticed(&self, cx: &mut Context<'_>) -> bool {
        self.activity.has_requests()
            && !self.has_read_to_end
            && !self.activity.is_http2()
            && matches!(
                self.socket.poll_peek(cx, &mut ReadBuf::new(&mut [0])),
                Poll::Ready(Ok(0) | Err(_))
            )
    }
}

impl AsyncRead for Tracked {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut self.socket).poll_read(cx, buffer);
        let read = (buffer.filled().len() - before) as u64;
        self.has_read_to_end |= result.is_ready() && read == 0;
        if self.activity.is_between_requests() {
            let unparsed = self.activity.unparsed.fetch_add(read, Relaxed) + read;
            // A head that arrives at once is parsed at once, and takes no lock.
            if result.is_pending() {
                self.activity.connection.hold(unparsed.min(MAX_UNPARSED_BYTES));
            }
        }
        result
    }
}

impl AsyncWrite for Tracked {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.activity.note(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(cx, slices);
        self.activity.note(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes whenever it is woken.
        if self.has_left_unnoticed(cx) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
