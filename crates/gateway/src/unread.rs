//! Takes the slot back from an HTTP/2 stream that is not read while its connection lives on.
//!
//! hyper does not poll a body that it cannot send, so no timer inside the body would ring.

use std::io;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tailwise_core::Endpoint;
use tailwise_protocol::ErrorCode;

use crate::body::ReplyBody;

pub(crate) struct Watched {
    pub body: ReplyBody,
    endpoint: Endpoint,
    /// `None` while the client is the one that waits.
    unread_since: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Watch(Mutex<Vec<Weak<Mutex<Watched>>>>);

impl Watch {
    pub fn over(&self, body: ReplyBody, endpoint: Endpoint) -> ReplyBody {
        let watched =
            Arc::new(Mutex::new(Watched { body, endpoint, unread_since: Some(Instant::now()) }));
        self.0.lock().push(Arc::downgrade(&watched));
        ReplyBody::Watched(watched)
    }

    pub fn cut_off_after(&self, limit: Duration) {
        let mut replies = std::mem::take(&mut *self.0.lock());
        replies.retain(|reply| reply.upgrade().is_some_and(|reply| reply.lock().survives(limit)));
        self.0.lock().append(&mut replies);
    }
}

impl Watched {
    pub fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        let bytes = self.body.poll_bytes(cx);
        self.unread_since = bytes.is_ready().then(Instant::now);
        bytes
    }

    /// Replacing the body drops its guard.
    fn survives(&mut self, limit: Duration) -> bool {
        if self.unread_since.is_none_or(|since| since.elapsed() < limit) {
            return true;
        }
        let message = format!("the reply was not read for {limit:?} (limits.client_timeout)");
        let is_stream = match &self.body {
            ReplyBody::Masked(masked) => !masked.is_whole,
            body => matches!(body, ReplyBody::Stream(_) | ReplyBody::Awaited { .. }),
        };
        let event = ErrorCode::RequestTimeout.because(message).to_event(self.endpoint, None);
        self.body = if is_stream { ReplyBody::whole(event) } else { ReplyBody::Cut };
        false
    }
}
