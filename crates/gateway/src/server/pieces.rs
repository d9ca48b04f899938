//! Hands a large reply to hyper a piece at a time.
//!
//! hyper drops a body as soon as it has taken its last bytes, and that ends the request. Taken in
//! one piece, a reply would count as delivered while nearly all of it was still in memory.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::proxy::ReplyBody;

/// About what hyper buffers for a connection.
const PIECE_BYTES: usize = 64 << 10;

pub(super) struct Pieces {
    body: ReplyBody,
    /// What is left of the body's last frame.
    rest: Bytes,
}

impl Pieces {
    pub fn of(body: ReplyBody) -> Self {
        Self { body, rest: Bytes::new() }
    }

    pub fn is_events(&self) -> bool {
        self.body.is_events()
    }
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.rest.is_empty() {
            // Events stay whole, so that an error event can follow any of them.
            let is_events = self.is_events();
            match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
                Some(Ok(frame)) if !is_events && frame.is_data() => {
                    self.rest = frame.into_data().unwrap_or_default();
                }
                other => return Poll::Ready(other),
            }
        }
        let length = self.rest.len().min(PIECE_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        let unread = self.body.size_hint().exact();
        unread
            .map(|unread| SizeHint::with_exact(unread + self.rest.len() as u64))
            .unwrap_or_default()
    }
}
