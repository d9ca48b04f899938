//! Takes the slot back from a client that stays connected and stops reading.
//!
//! hyper does not poll a body that it cannot send, so no timer inside the body would ring.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tailwise_protocol::ErrorCode;

use crate::body::ReplyBody;

pub(crate) struct Watched {
    pub body: ReplyBody,
    /// `None` while the client is the one that waits.
    unread_since: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Watch(Mutex<Vec<Weak<Mutex<Watched>>>>);

impl Watch {
    pub fn over(&self, body: ReplyBody) -> ReplyBody {
        let watched = Arc::new(Mutex::new(Watched { body, unread_since: Some(Instant::now()) }));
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
    pub fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let bytes = self.body.poll_bytes(cx);
        self.unread_since = bytes.is_ready().then(Instant::now);
        bytes
    }

    /// Replacing the body drops its guard.
    fn survives(&mut self, limit: Duration) -> bool {
        if self.unread_since.is_none_or(|since| since.elapsed() < limit) {
            return true;
        }
        self.body = ReplyBody::whole(match &self.body {
            ReplyBody::Whole { bytes, .. } => bytes.clone(),
            _ => ErrorCode::RequestTimeout
                .because(format!("the reply was not read for {limit:?} (limits.client_timeout)"))
                .to_event(),
        });
        false
    }
}
