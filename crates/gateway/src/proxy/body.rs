//! The body of the gateway's replies.

use std::io;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::{Body, Frame, SizeHint};
use tailwise_core::Endpoint;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::Driver;
use super::private_cache::Masked;

/// It owns its request, which so ends when hyper drops the body.
pub(crate) enum ReplyBody {
    Whole {
        bytes: Bytes,
        /// The request's driver or recording, if it has one.
        _owner: Option<Box<dyn Send>>,
    },
    Streamed {
        driver: Box<Driver>,
        is_events: bool,
    },
    /// The headers went out before the first token, or the stream is being resumed. The filler
    /// keeps it alive meanwhile.
    Awaited {
        body: BoxFuture<'static, ReplyBody>,
        ticks: Interval,
        filler: Bytes,
    },
    Masked(Box<Masked>),
}

impl ReplyBody {
    pub fn whole(bytes: Bytes) -> Self {
        Self::Whole { bytes, _owner: None }
    }

    pub(super) fn owned(bytes: Bytes, owner: Box<dyn Send>) -> Self {
        Self::Whole { bytes, _owner: Some(owner) }
    }

    pub(super) fn awaited(
        body: BoxFuture<'static, Self>,
        first_filler: Duration,
        keep_alive: Duration,
        filler: Bytes,
    ) -> Self {
        let mut ticks = interval_at(Instant::now() + first_filler, keep_alive);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self::Awaited { body, ticks, filler }
    }

    /// Whether it is a stream of events, to which an error event could be added.
    pub fn is_events(&self) -> bool {
        match self {
            Self::Whole { .. } => false,
            Self::Streamed { is_events, .. } => *is_events,
            Self::Awaited { .. } => true,
            Self::Masked(masked) => masked.is_events,
        }
    }

    pub(super) fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        match self {
            Self::Whole { bytes, .. } => {
                Poll::Ready(Some(std::mem::take(bytes)).filter(|bytes| !bytes.is_empty()).map(Ok))
            }
            Self::Streamed { driver, .. } => match ready!(driver.poll_bytes(cx)) {
                ControlFlow::Continue(next) => Poll::Ready(next),
                ControlFlow::Break(broken) => {
                    let ended = std::mem::replace(self, Self::whole(Bytes::new()));
                    if let Self::Streamed { driver, .. } = ended {
                        *self = driver.resume(broken);
                    }
                    self.poll_bytes(cx)
                }
            },
            Self::Masked(masked) => masked.poll_bytes(cx),
            Self::Awaited { body, ticks, filler } => {
                if let Poll::Ready(body) = body.as_mut().poll(cx) {
                    *self = body;
                    return self.poll_bytes(cx);
                }
                ready!(ticks.poll_tick(cx));
                Poll::Ready(Some(Ok(filler.clone())))
            }
        }
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.get_mut().poll_bytes(cx).map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole { bytes, .. } => SizeHint::with_exact(bytes.len() as u64),
            Self::Masked(masked) => masked.size_hint(),
            _ => SizeHint::default(),
        }
    }
}

/// An event where the API has one, since agents' idle timers do not count comments.
pub(super) fn keep_alive_for(endpoint: Endpoint, takes_unknown_events: bool) -> Bytes {
    Bytes::from_static(match endpoint {
        Endpoint::Messages => b"event: ping\ndata: {\"type\":\"ping\"}\n\n",
        Endpoint::Responses if takes_unknown_events => {
            b"event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n"
        }
        _ => b": keep-alive\n\n",
    })
}
