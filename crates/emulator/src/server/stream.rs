//! A reply as server-sent events.

use std::sync::Arc;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::Value;
use tokio::sync::Notify;

use super::Site;
use super::routes::Body;
use crate::job::Job;
use crate::pacer::Ticket;

/// Bounds what is rendered at once for a reader that has fallen behind.
const MAX_TOKENS_PER_FRAME: u32 = 64;

struct Stream {
    site: Arc<Site>,
    job: Job,
    ticket: Ticket,
    began: Arc<Notify>,
    sent: u32,
    /// A text chunk, less its text. Rendering JSON for each token would cost a benchmark more
    /// CPU than the gateway that it measures.
    template: (String, String),
}

pub(super) fn body(site: Arc<Site>, job: Job, ticket: Ticket, began: Arc<Notify>) -> Body {
    let [one, other] = ["a", "b"].map(|text| event(&site.face.text_chunk(&job, text)));
    let text_at = one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let template = (one[..text_at].into(), one[text_at + 1..].into());
    let stream = Stream { site, job, ticket, began, sent: 0, template };
    let frames = futures_util::stream::unfold(stream, async |mut stream| {
        let text = stream.next_frame().await?;
        Some((Ok(Frame::data(Bytes::from(text))), stream))
    });
    StreamBody::new(frames).boxed_unsync()
}

fn event(chunk: &Value) -> String {
    format!("data: {chunk}\n\n")
}

impl Stream {
    async fn next_frame(&mut self) -> Option<String> {
        let Self { site, job, template: (before, after), .. } = self;
        if self.sent == job.output_tokens {
            return None;
        }
        let progress = self.ticket.reach(self.sent + 1).await;
        let mut frame = String::with_capacity(before.len() + after.len() + 16);
        if self.sent == 0 {
            self.began.notify_one();
            let role = site.face.role_chunk(job).filter(|_| job.is_chat);
            frame.extend(role.as_ref().map(event));
        }
        let ready = progress.output_tokens.min(self.sent + MAX_TOKENS_PER_FRAME);
        for index in self.sent..ready {
            let [space, word] = job.piece(index);
            if index + 1 < job.output_tokens {
                frame.extend([before.as_str(), space, word, after.as_str()]);
            } else {
                let closing = site.face.closing_chunks(job, &[space, word].concat(), &progress);
                frame.extend(closing.iter().map(event));
                frame.push_str("data: [DONE]\n\n");
            }
        }
        self.sent = ready;
        Some(frame)
    }
}
