//! Takes the slot back from an HTTP/2 stream that is not read while its connection lives on.
//!
//! hyper does not poll a body that it cannot send, so no timer inside the body would ring.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tailwise_core::Endpoint;
use tailwise_protocol::ErrorCode;
use tokio::time::Instant;

use super::pieces::Pieces;
use crate::proxy::ReplyBody;

#[derive(Default)]
pub(crate) struct StalledStreams(Mutex<Vec<Weak<Mutex<Stream>>>>);

/// A reply's body that can be cut off from outside.
pub(super) struct Watched(Arc<Mutex<Stream>>);

struct Stream {
    /// `None` once it has been cut off with no way to say so but a reset.
    body: Option<Pieces>,
    endpoint: Endpoint,
    /// `None` while the client is the one that waits.
    unread_since: Option<Instant>,
}

impl StalledStreams {
    pub(super) fn watch(&self, body: Pieces, endpoint: Endpoint) -> Watched {
        let stream = Stream { body: Some(body), endpoint, unread_since: Some(Instant::now()) };
        let stream = Arc::new(Mutex::new(stream));
        self.0.lock().push(Arc::downgrade(&stream));
        Watched(stream)
    }

    pub fn cut_off_after(&self, limit: Duration) {
        let mut streams = std::mem::take(&mut *self.0.lock());
        streams.retain(|stream| {
            stream.upgrade().is_some_and(|stream| !stream.lock().cut_off_after(limit))
        });
        self.0.lock().append(&mut streams);
    }
}

impl Stream {
    /// Returns whether it was cut off. Replacing the body ends its request.
    fn cut_off_after(&mut self, limit: Duration) -> bool {
        if self.unread_since.is_none_or(|since| since.elapsed() < limit) {
            return false;
        }
        let message = format!("the reply was not read for {limit:?} (limits.client_timeout)");
        let event = ErrorCode::RequestTimeout.because(message).to_event(self.endpoint, None);
        self.body =
            self.body.take().filter(Pieces::is_events).map(|_| Pieces::of(ReplyBody::whole(event)));
        true
    }
}

impl Body for Watched {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut stream = self.0.lock();
        let Some(body) = &mut stream.body else {
            return Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into())));
        };
        let frame = Pin::new(body).poll_frame(cx);
        stream.unread_since = frame.is_ready().then(Instant::now);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
