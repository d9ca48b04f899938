//! Passes on a reply that is not understood, such as audio, as it comes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Body;
use tailwise_core::Outcome;
use tailwise_protocol::ErrorCode;
use tailwise_scheduler::Failure;
use tokio::time::{Sleep, sleep};

use crate::guard::Guard;
use crate::upstream::Reply;

pub(crate) struct Pipe {
    /// It is dropped before the guard frees the slot.
    reply: Option<Reply>,
    guard: Box<Guard>,
    opening: Bytes,
    /// Set while the backend is the one that is waited for.
    alarm: Option<Pin<Box<Sleep>>>,
}

impl Pipe {
    pub fn new(reply: Reply, opening: Bytes, guard: Box<Guard>) -> Box<Self> {
        Box::new(Self { reply: Some(reply), guard, opening, alarm: None })
    }

    pub fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        if !self.opening.is_empty() {
            return Poll::Ready(Some(Ok(std::mem::take(&mut self.opening))));
        }
        let Some(reply) = &mut self.reply else { return Poll::Ready(None) };
        let code = match Pin::new(&mut reply.body).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) => {
                self.alarm = None;
                return Poll::Ready(Some(Ok(frame.into_data().unwrap_or_default())));
            }
            Poll::Ready(None) => {
                self.reply.take().into_iter().for_each(Reply::release);
                self.guard.end(Outcome::Ok);
                return Poll::Ready(None);
            }
            Poll::Ready(Some(Err(_))) => ErrorCode::BackendError,
            Poll::Pending => {
                let limit = self.guard.live.config.limits.stream_idle_timeout;
                ready!(self.alarm.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(cx));
                ErrorCode::BackendTimeout
            }
        };
        self.reply = None;
        self.guard.break_off(Failure::Fault, code, "broke off its reply, or fell silent");
        Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into())))
    }
}
