//! A reply as server-sent events.

use std::sync::Arc;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::Value;
use tokio::sync::Notify;

use super::SharedState;
use super::routes::Body;
use crate::api::Api;
use crate::job::Job;
use crate::pacer::RequestHandle;

/// Bounds what is rendered at once for a reader that has fallen behind.
const MAX_TOKENS_PER_FRAME: u32 = 64;

struct Stream {
    shared: Arc<SharedState>,
    api: &'static dyn Api,
    job: Job,
    handle: RequestHandle,
    began: Arc<Notify>,
    sent_tokens: u32,
    sent_events: u32,
    /// The text before and after a filler token in a delta event. Rendering JSON for each token
    /// would cost a benchmark more CPU than the gateway that it measures.
    template: Option<(String, String)>,
}

pub(super) fn body(
    shared: Arc<SharedState>,
    api: &'static dyn Api,
    job: Job,
    handle: RequestHandle,
    began: Arc<Notify>,
) -> Body {
    let face = &*shared.face;
    let template = (job.is_filler() && api.has_uniform_deltas()).then(|| {
        let [one, other] = ["a", "b"].map(|text| api.frame(face, api.delta(face, &job, text), 0));
        let text_at = one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        (one[..text_at].into(), one[text_at + 1..].into())
    });
    let stream =
        Stream { shared, api, job, handle, began, sent_tokens: 0, sent_events: 0, template };
    let frames = futures_util::stream::unfold(stream, async |mut stream| {
        let text = stream.next_frame().await?;
        Some((Ok(Frame::data(Bytes::from(text))), stream))
    });
    StreamBody::new(frames).boxed_unsync()
}

impl Stream {
    async fn next_frame(&mut self) -> Option<String> {
        let Self { shared, api, job, template, sent_events, .. } = self;
        let (face, first, total) = (&*shared.face, self.sent_tokens, job.output_tokens);
        if first == total {
            return None;
        }
        let greeting =
            if *sent_events == 0 && first == 0 { api.greeting(face, job) } else { vec![] };
        let mut write = |frame: &mut String, events: Vec<Value>| {
            for event in events {
                frame.push_str(&api.frame(face, event, *sent_events));
                *sent_events += 1;
            }
        };
        let template_bytes = template.as_ref().map_or(0, |(one, other)| one.len() + other.len());
        let mut frame = String::with_capacity(template_bytes + 16);
        if !greeting.is_empty() {
            write(&mut frame, greeting);
            return Some(frame);
        }

        let is_held = job.tool().is_some() && face.http_behaviour().holds_tool_calls;
        let progress = self.handle.reach(if is_held { total } else { first + 1 }).await;
        if first == 0 {
            self.began.notify_one();
            write(&mut frame, api.opening(face, job, &progress));
        }
        if is_held {
            write(&mut frame, api.closing(face, job, &job.text(), &progress));
            self.sent_tokens = total;
            return Some(frame + api.terminator());
        }
        self.sent_tokens = progress.output_tokens.min(first + MAX_TOKENS_PER_FRAME);
        for index in first..self.sent_tokens {
            let [space, word] = job.piece(index);
            if index + 1 == total {
                write(&mut frame, api.closing(face, job, &[space, word].concat(), &progress));
                frame.push_str(api.terminator());
            } else if let Some((before, after)) = template {
                frame.extend([before.as_str(), space, word, after.as_str()]);
            } else {
                write(&mut frame, vec![api.delta(face, job, &[space, word].concat())]);
            }
        }
        Some(frame)
    }
}
