//! Reads a reply that the gateway does not understand, such as audio, as it comes.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::Body;
use tailwise_engines::client::Reply;
use tailwise_protocol::ErrorCode;
use tailwise_scheduler::Failure;
use tokio::time::{Sleep, sleep};

use super::answer::{Breakage, Relayed};

pub(super) struct Pipe {
    pub is_complete: bool,
    /// `None` once there is nothing more to read.
    reply: Option<Reply>,
    opening: Bytes,
    idle_timeout: Duration,
    /// Set while the backend, and not the client, is the one that is waited for.
    alarm: Option<Pin<Box<Sleep>>>,
}

impl Pipe {
    pub fn new(reply: Reply, opening: Bytes, idle_timeout: Duration) -> Box<Self> {
        Box::new(Self {
            is_complete: false,
            reply: Some(reply),
            opening,
            idle_timeout,
            alarm: None,
        })
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Relayed> {
        if !self.opening.is_empty() {
            return Poll::Ready(Relayed::Bytes(std::mem::take(&mut self.opening)));
        }
        let Some(reply) = &mut self.reply else { return Poll::Ready(Relayed::End) };
        let code = match Pin::new(&mut reply.body).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) => {
                self.alarm = None;
                return Poll::Ready(Relayed::Bytes(frame.into_data().unwrap_or_default()));
            }
            Poll::Ready(None) => {
                if let Some(reply) = self.reply.take() {
                    reply.release();
                }
                self.is_complete = true;
                return Poll::Ready(Relayed::End);
            }
            Poll::Ready(Some(Err(_))) => ErrorCode::BackendError,
            Poll::Pending => {
                ready!(
                    self.alarm
                        .get_or_insert_with(|| Box::pin(sleep(self.idle_timeout)))
                        .as_mut()
                        .poll(cx)
                );
                ErrorCode::BackendTimeout
            }
        };
        Poll::Ready(Relayed::Broke(self.break_off(
            Failure::Fault,
            code,
            "broke off its reply, or fell silent",
        )))
    }

    pub fn break_off(&mut self, failure: Failure, code: ErrorCode, cause: &str) -> Breakage {
        self.reply = None;
        Breakage { failure, code, cause: cause.into(), event: None, may_resume: false }
    }
}
