//! Watches a streamed reply go by, and makes the few changes that the client should see.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use tailwise_core::{Endpoint, FinishReason, Gaps, Moment};

use crate::event::Event;
use crate::json::Json;
use crate::packed::PackedText;
use crate::pattern::Pattern;
use crate::quality::{Channel, Output};
use crate::splice::Splices;
use crate::{EngineError, Seam, Transcript, Usage, json, sse};

pub struct StreamOptions<'a> {
    pub endpoint: Endpoint,
    pub public_model: &'a str,
    /// The client asked for the usage chunk.
    pub keep_usage: bool,
    /// How many choices must finish for the reply to be whole.
    pub choices: u32,
    pub max_event_bytes: usize,
    /// The count of prompt tokens which shows that the engine cut the prompt.
    pub cut_count: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StreamEnd {
    Complete,
    /// The engine sent an error. It has not been passed on, nor anything after it.
    Failed(EngineError),
    /// The bytes stopped before the reply did.
    Truncated,
    EventTooLarge,
    /// The reply is to a part of the prompt.
    PromptCut,
    /// What the backend did that the client's API cannot express.
    Untranslatable(&'static str),
}

/// What it observes does not depend on how the bytes were split.
#[derive(Debug)]
pub struct StreamObserver {
    endpoint: Endpoint,
    framer: sse::Framer,
    pattern: Pattern,
    /// What the text in the pattern is part of.
    pattern_channel: Channel,
    quoted_model: String,
    keep_usage: bool,
    max_event_bytes: usize,
    cut_count: Option<u32>,
    unfinished_choices: u32,
    /// The highest `index` so far. An engine may ignore `n`, or run the choices in turn.
    last_choice: u32,
    finished_choices: u32,
    /// The token chunks of the choices that finished before the last one.
    chunks_of_finished: u32,
    /// The tokens that shared a chunk with an earlier choice's.
    packed_tokens: u32,
    text: PackedText,
    pub first_token: Option<Moment>,
    pub last_token: Moment,
    empty_tokens: Option<EmptyTokens>,
    finished_at: Option<Moment>,
    /// When the last event with data came; a comment is not progress.
    pub last_event: Moment,
    /// The events with data, whatever they said.
    pub events: u32,
    /// Chunks with text, reasoning or a tool call.
    pub chunks: u32,
    pub gaps: Gaps,
    pub usage: Usage,
    pub finish_reason: Option<FinishReason>,
    pub response_id: Option<String>,
    pub end: Option<StreamEnd>,
    pub has_reasoning: bool,
    pub output: Output,
    /// What has been passed on, for as long as all of that is plain text.
    pub transcript: Option<Transcript>,
    /// Set if it continues another stream.
    seam: Option<Box<Seam>>,
}

/// The chunks that stood for a token with no text.
#[derive(Clone, Copy, Debug)]
struct EmptyTokens {
    count: u32,
    first: Moment,
    last: Moment,
}

impl StreamObserver {
    pub fn new(options: &StreamOptions<'_>) -> Self {
        Self {
            endpoint: options.endpoint,
            framer: sse::Framer::default(),
            pattern: Pattern::default(),
            pattern_channel: Channel::default(),
            quoted_model: json::quote(options.public_model),
            keep_usage: options.keep_usage,
            max_event_bytes: options.max_event_bytes,
            cut_count: options.cut_count,
            unfinished_choices: options.choices,
            last_choice: 0,
            finished_choices: 0,
            chunks_of_finished: 0,
            packed_tokens: 0,
            text: PackedText::default(),
            first_token: None,
            last_token: Moment::ORIGIN,
            empty_tokens: None,
            finished_at: None,
            last_event: Moment::ORIGIN,
            events: 0,
            chunks: 0,
            gaps: Gaps::default(),
            usage: Usage::default(),
            finish_reason: None,
            response_id: None,
            end: None,
            has_reasoning: false,
            output: Output::default(),
            transcript: None,
            seam: None,
        }
    }

    /// Call it before the first bytes.
    pub fn keep_transcript(&mut self) {
        self.transcript = Some(Transcript::new(self.endpoint));
    }

    /// Call it before the first bytes. What is observed stays the engine's own.
    pub fn continue_at(&mut self, seam: Seam) {
        self.seam = Some(seam.into());
    }

    /// Of an event that has not ended yet.
    pub fn held_bytes(&self) -> usize {
        self.framer.held_bytes()
    }

    /// Takes bytes from the engine and returns those for the client: whole events only, so that
    /// an error event can always follow.
    pub fn feed(&mut self, now: Moment, chunk: Bytes) -> Bytes {
        if self.end.is_some() {
            return Bytes::new();
        }
        if self.framer.held_bytes() == 0
            && self.seam.is_none()
            && let Some((text, model)) = self.pattern.fit(&chunk)
        {
            if let Some(transcript) = &mut self.transcript {
                transcript.push(text);
            }
            (self.last_event, self.events) = (now, self.events.saturating_add(1));
            self.count_output(now, text);
            self.output.add_text(self.pattern_channel, text);
            let Some(model) = model else { return chunk };
            return [&chunk[..model.start], self.quoted_model.as_bytes(), &chunk[model.end..]]
                .concat()
                .into();
        }
        let whole = self.framer.push(chunk);
        let out = self.pass(now, whole);
        if self.framer.held_bytes() > self.max_event_bytes {
            self.end.get_or_insert(StreamEnd::EventTooLarge);
        }
        out
    }

    /// The engine's body has ended cleanly. Returns the last bytes for the client.
    pub fn close(&mut self, now: Moment) -> Bytes {
        let rest = self.framer.take_rest();
        if self.end.is_some() {
            return Bytes::new();
        }
        // Some servers leave out the last blank line, or `[DONE]` itself.
        let is_whole = |data: Cow<'_, [u8]>| *data == *b"[DONE]" || Json::object(&data).is_some();
        let cut_short = sse::data(&rest).is_some_and(|data| !is_whole(data));
        let out = if cut_short { Bytes::new() } else { self.pass(now, rest) };
        let complete = self.unfinished_choices == 0 && !cut_short;
        self.end.get_or_insert(if complete { StreamEnd::Complete } else { StreamEnd::Truncated });
        match self.end {
            Some(StreamEnd::Complete) => out,
            // The transcript has this event's text, so the client must too.
            _ if self.transcript.is_some() && sse::data(&out).is_some() => {
                [out.trim_ascii_end(), b"\n\n"].concat().into()
            }
            _ => Bytes::new(),
        }
    }

    /// There is a token or a finish: the reply cannot start again on another backend.
    pub fn has_begun(&self) -> bool {
        self.first_token.is_some() || self.finish_reason.is_some()
    }

    /// The chunks that carried a token, with or without text. Each counts once for each choice.
    pub fn token_chunks(&self) -> u32 {
        let empty = self.empty_tokens.map_or(0, |empty| empty.count);
        self.chunks.saturating_add(empty).saturating_add(self.packed_tokens)
    }

    /// For a stream without usage, whose chunks may each have several tokens.
    pub fn least_tokens(&self) -> u32 {
        self.text.least_tokens(self.token_chunks())
    }

    /// How many of the `tokens` of all choices are the longest one's. It is the one that spans the
    /// [decode time](Self::decode_time).
    pub fn tokens_of_longest_choice(&self, tokens: u32) -> u32 {
        let share = self.chunks_of_each_running() / f64::from(self.token_chunks().max(1));
        (f64::from(tokens) * share).round() as u32
    }

    /// Choices are decoded in one batch, so those that still run have had as many tokens.
    fn chunks_of_each_running(&self) -> f64 {
        let chunks = self.token_chunks().saturating_sub(self.chunks_of_finished);
        f64::from(chunks) / f64::from(self.running_choices())
    }

    /// At least one: the last to finish keeps the chunks that are left.
    fn running_choices(&self) -> u32 {
        let begun = self.last_choice.saturating_add(1);
        begun.saturating_sub(self.finished_choices).min(self.unfinished_choices).max(1)
    }

    /// From the first token to the last; `None` for a single chunk. The engine's count of tokens
    /// includes those with no text, so this must too.
    pub fn decode_time(&self) -> Option<Duration> {
        let (mut first, mut last, mut chunks) = (self.first_token?, self.last_token, self.chunks);
        let counted = self.usage.output.unwrap_or(self.token_chunks());
        // With more chunks than tokens, the empty ones were something else.
        if let Some(empty) = self.empty_tokens.filter(|_| counted >= self.token_chunks()) {
            (first, last) = (first.min(empty.first), last.max(empty.last));
            chunks = self.token_chunks();
        }
        // The token that ends a reply is counted, and its chunk has only the finish reason.
        if let Some(finished) = self.finished_at.filter(|_| counted > chunks) {
            last = last.max(finished);
        }
        (chunks > 1).then(|| last.since(first))
    }

    fn pass(&mut self, now: Moment, events: Bytes) -> Bytes {
        let quoted_model = std::mem::take(&mut self.quoted_model);
        let mut splices = Splices::default();
        let mut end = events.len();
        for span in sse::events(&events) {
            let Some(data) = sse::data(&events[span.clone()]) else { continue };
            (self.last_event, self.events) = (now, self.events.saturating_add(1));
            if *data == *b"[DONE]" {
                // These APIs end with their own events, so `[DONE]` does not complete their
                // streams.
                let has_own = matches!(self.endpoint, Endpoint::Messages | Endpoint::Responses);
                end = self.end_with(span, !has_own || self.finish_reason.is_some());
                break;
            }
            let Some(object) = Event::read(self.endpoint, &data) else {
                // The client may find text in it.
                self.transcript.take_if(|_| !data.is_empty());
                continue;
            };
            if object.is_failure {
                self.end = Some(StreamEnd::Failed(EngineError::read(&data)));
                end = span.start;
                break;
            }
            if self.cut_count.is_some() && object.usage.prompt == self.cut_count {
                (self.end, end) = (Some(StreamEnd::PromptCut), span.start);
                break;
            }
            self.observe(now, &object);
            self.transcript.take_if(|transcript| !transcript.add(&object, &data));
            if object.is_last {
                end = self.end_with(span.clone(), true);
            }
            let model = object.model.filter(|model| model.raw() != quoted_model);
            if let (Some(text), Cow::Borrowed(_)) = (object.only_text(), &data) {
                let event = &events[span.clone()];
                self.pattern_channel = object.channel();
                let Range { start, end } = text.span_in(event);
                self.pattern.learn(
                    event,
                    start + 1..end - 1,
                    model.map(|model| model.span_in(event)),
                );
            }
            if object.is_usage_only && !self.keep_usage {
                splices.replace(span, "");
            } else if let Some(model) = model {
                match data {
                    Cow::Borrowed(_) => splices.replace(model.span_in(&events), &quoted_model),
                    // Data on several lines was joined into a copy, so find the value in the
                    // original lines.
                    Cow::Owned(_) => {
                        if let Some(written) = sse::unjoined(&events[span], model.span_in(&data)) {
                            let start = written.as_ptr().addr() - events.as_ptr().addr();
                            splices.replace(start..start + written.len(), &quoted_model);
                        }
                    }
                }
            }
            if object.is_last {
                break;
            }
        }
        let out = splices.apply(events.slice(..end));
        self.quoted_model = quoted_model;
        match &self.seam {
            Some(seam) => seam.join(&out),
            None => out,
        }
    }

    /// Takes the event that closes a stream, and returns where the client's bytes end.
    fn end_with(&mut self, last: Range<usize>, is_due: bool) -> usize {
        let is_real = is_due && self.has_begun();
        self.end = Some(if is_real { StreamEnd::Complete } else { StreamEnd::Truncated });
        if is_real { last.end } else { last.start }
    }

    fn observe(&mut self, now: Moment, event: &Event<'_>) {
        // No token is made after the engine has counted them.
        if event.finished > 0 && self.usage.output.is_none() {
            self.finished_at = Some(now);
        }
        event.add_to(&mut self.output);
        self.usage = event.usage.or(self.usage);
        self.has_reasoning |= event.has_reasoning;
        self.finish_reason = event.finish_reason.or(self.finish_reason);
        if self.response_id.is_none() {
            self.response_id = event.id.and_then(Json::text).map(Into::into);
        }
        if event.has_output {
            self.count_output(
                now,
                event.text.map_or(&[], |text| text.raw().trim_matches('"').as_bytes()),
            );
            self.packed_tokens = self.packed_tokens.saturating_add(event.further_outputs);
        } else if event.is_empty_token {
            let empty =
                self.empty_tokens.get_or_insert(EmptyTokens { count: 0, first: now, last: now });
            (empty.count, empty.last) = (empty.count.saturating_add(1), now);
        }
        self.last_choice = self.last_choice.max(event.last_choice);
        if event.finished > 0 {
            let before_the_last = event.finished.min(self.running_choices() - 1);
            // In the middle of a step only some have its token. This one has, if it came along.
            let each = self.chunks_of_each_running();
            let each = if event.has_output { each.ceil() } else { each.floor() };
            let chunks = before_the_last.saturating_mul(each as u32);
            self.chunks_of_finished = self.chunks_of_finished.saturating_add(chunks);
            self.finished_choices = self.finished_choices.saturating_add(event.finished);
            self.unfinished_choices = self.unfinished_choices.saturating_sub(event.finished);
        }
    }

    fn count_output(&mut self, now: Moment, text: &[u8]) {
        self.text.add(text);
        match self.first_token {
            Some(_) => self.gaps.record(now.since(self.last_token)),
            None => self.first_token = Some(now),
        }
        self.last_token = now;
        self.chunks = self.chunks.saturating_add(1);
    }
}
