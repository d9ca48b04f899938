//! Reading a body whole, and the body of the gateway's replies.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tailwise_core::Endpoint;
use tokio::time::{Interval, MissedTickBehavior};

use crate::buffers::Charge;
use crate::guard::Guard;
use crate::pipe::Pipe;
use crate::private_cache::Masked;
use crate::relay::Relay;
use crate::unread::Watched;

/// A stated length is trusted this far before the bytes come.
const MAX_PREALLOCATION: u64 = 1 << 20;

/// Agents' idle timers count events, and not comments.
pub(crate) fn keep_alive_for(endpoint: Endpoint, takes_events: bool) -> Bytes {
    Bytes::from_static(match endpoint {
        Endpoint::Messages => b"event: ping\ndata: {\"type\":\"ping\"}\n\n",
        Endpoint::Responses if takes_events => {
            b"event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n"
        }
        _ => b": keep-alive\n\n",
    })
}

pub enum ReadError {
    TooLarge,
    NoRoom,
    Broken(hyper::Error),
}

pub(crate) async fn read_whole(
    body: &mut Incoming,
    limit: u64,
    mut charge: Option<&mut Charge>,
) -> Result<Bytes, ReadError> {
    let stated = body.size_hint().lower();
    if stated > limit {
        return Err(ReadError::TooLarge);
    }
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame.map_err(ReadError::Broken)?.into_data() else { continue };
        if (whole.len() + data.len()) as u64 > limit {
            return Err(ReadError::TooLarge);
        } else if charge.as_mut().is_some_and(|it| !it.grow_to(whole.len() + data.len())) {
            return Err(ReadError::NoRoom);
        }
        if whole.is_empty() {
            if body.is_end_stream() {
                return Ok(data);
            }
            whole.reserve(stated.min(MAX_PREALLOCATION) as usize);
        }
        whole.extend_from_slice(&data);
    }
    Ok(whole.into())
}

/// It owns the request's guard, so the request ends when hyper drops the body.
pub(crate) enum ReplyBody {
    Whole {
        bytes: Bytes,
        _guard: Option<Box<Guard>>,
    },
    Stream(Box<Relay>),
    Pipe(Box<Pipe>),
    /// It cannot be finished, and has no way to say so but a broken connection.
    Cut,
    /// The headers went out before the first token. The filler keeps the stream alive meanwhile.
    Awaited {
        body: BoxFuture<'static, ReplyBody>,
        ticks: Interval,
        filler: Bytes,
    },
    Masked(Box<Masked>),
    Watched(Arc<Mutex<Watched>>),
}

impl ReplyBody {
    pub fn whole(bytes: Bytes) -> Self {
        Self::Whole { bytes, _guard: None }
    }

    pub fn guarded(bytes: Bytes, guard: Box<Guard>) -> Self {
        Self::Whole { bytes, _guard: Some(guard) }
    }

    pub fn awaited(body: BoxFuture<'static, Self>, keep_alive: Duration, filler: Bytes) -> Self {
        let mut ticks = tokio::time::interval(keep_alive);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self::Awaited { body, ticks, filler }
    }

    pub fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        match self {
            Self::Whole { bytes, .. } => {
                Poll::Ready(Some(std::mem::take(bytes)).filter(|it| !it.is_empty()).map(Ok))
            }
            Self::Stream(relay) => relay.poll_bytes(cx).map(|bytes| bytes.map(Ok)),
            Self::Pipe(pipe) => pipe.poll_bytes(cx),
            Self::Cut => Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into()))),
            Self::Masked(masked) => masked.poll_bytes(cx),
            Self::Watched(watched) => watched.lock().poll_bytes(cx),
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
            Self::Watched(watched) => watched.lock().body.size_hint(),
            Self::Masked(masked) => masked.size_hint(),
            _ => SizeHint::default(),
        }
    }
}
