//! Finds the connections that hold a place and do nothing: silent, idle, or not reading.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// How often in each timeout a connection is checked, so it is closed at most a quarter late.
const CHECKS: u32 = 4;
/// A shorter write may be only the answer to an HTTP/2 ping.
const LEAST_PROGRESS: usize = 64;

#[derive(Default)]
pub(super) struct Activity {
    requests: AtomicU32,
    /// Since the last check. Bytes from the client do not count, or a trickle of them would keep it open.
    has_progressed: AtomicBool,
    is_blocked: AtomicBool,
}

/// One request, from its headers to the end of its reply.
pub(super) struct Open(Arc<Activity>);

pub(super) struct Tracked<S> {
    pub socket: S,
    pub activity: Arc<Activity>,
}

impl Activity {
    pub fn open(self: &Arc<Self>) -> Open {
        self.requests.fetch_add(1, Relaxed);
        Open(self.clone())
    }

    /// Resolves once the client has kept the connection waiting for `timeout`.
    pub async fn stalled(&self, timeout: Duration) {
        let mut quiet_checks = 0;
        while quiet_checks < CHECKS {
            tokio::time::sleep(timeout / CHECKS).await;
            let is_clients_turn = self.requests.load(Relaxed) == 0 || self.is_blocked.load(Relaxed);
            let is_quiet = !self.has_progressed.swap(false, Relaxed) && is_clients_turn;
            quiet_checks = if is_quiet { quiet_checks + 1 } else { 0 };
        }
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

impl<S: AsyncRead + Unpin> AsyncRead for Tracked<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Tracked<S> {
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
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
