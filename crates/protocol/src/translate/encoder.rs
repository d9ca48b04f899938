//! Turns a chat's reply, streamed or whole, into one of the client's API.

mod reply;

use bytes::Bytes;

use super::writing::Events;
use crate::json::{self, Json};
use crate::{SequenceNumber, StreamEnd, StreamObserver, Transcript, Usage, sse};
pub(super) use reply::{Block, Fault, Kind, Reply};

/// What a reply gets from the gateway, and not from its backend.
pub struct ReplyOptions {
    /// Its ids are made from this.
    pub nonce: u128,
    pub model: String,
    /// In seconds since 1970.
    pub created_at: u64,
    /// Of its text, reasoning and tool calls, all of which are held until it ends.
    pub max_bytes: usize,
}

/// How one API writes a reply. `at` is the index of a block.
pub(super) trait Write: Send + Sync {
    fn id_prefix(&self) -> &'static str;
    /// What it keeps of the request.
    fn held_bytes(&self) -> usize;
    /// The text that the reply goes on from.
    fn prefill(&self) -> &str {
        ""
    }
    fn begin(&self, reply: &Reply, events: &mut Events);
    fn open(&self, reply: &Reply, at: usize, events: &mut Events);
    fn delta(&self, reply: &Reply, at: usize, text: &str, events: &mut Events);
    fn close(&self, reply: &Reply, at: usize, events: &mut Events);
    fn end(&self, reply: &Reply, events: &mut Events);
    fn whole(&self, reply: &Reply) -> Result<String, Fault>;
}

/// It belongs to the reply and not to a backend, so a stream that is resumed goes on through it.
pub struct Encoder {
    writer: Box<dyn Write>,
    reply: Reply,
    max_bytes: usize,
    events: Events,
    stage: Stage,
    /// How many blocks the client has whole. Only the next one may be open, and the rest wait.
    closed: usize,
    /// How much the client has of the open block's text. `None` if no block is open.
    sent_bytes: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    Begun,
    Ended,
}

impl Encoder {
    pub(super) fn new(writer: impl Write + 'static, options: ReplyOptions) -> Self {
        let ReplyOptions { nonce, model, created_at, max_bytes } = options;
        let reply = Reply {
            id: format!("{}_{nonce:032x}", writer.id_prefix()),
            nonce,
            model,
            created_at,
            blocks: Vec::new(),
            finish_reason: None,
            matched_stop: None,
            usage: Usage::default(),
            reasoning_tokens: None,
            chunks: 0,
            bytes: 0,
        };
        let (writer, events) = (Box::new(writer), Events::default());
        Self { writer, reply, max_bytes, events, stage: Stage::New, closed: 0, sent_bytes: None }
    }

    pub fn id(&self) -> &str {
        &self.reply.id
    }

    pub fn next_sequence_number(&self) -> SequenceNumber {
        SequenceNumber(self.events.next_sequence_number)
    }

    pub fn held_bytes(&self) -> usize {
        self.reply.bytes + self.writer.held_bytes()
    }

    /// The body for the client. `repeats_prefill` says that the chat's text begins with it.
    pub fn whole(mut self, chat: &[u8], repeats_prefill: bool) -> Result<Bytes, Fault> {
        self.add(chat)?;
        let text = self.reply.blocks.iter_mut().find(|block| block.kind == Kind::Text);
        if let Some(Block { text, .. }) = text.filter(|_| repeats_prefill)
            && let Some(rest) = text.strip_prefix(self.writer.prefill())
        {
            *text = rest.to_owned();
        }
        self.reply.finish(0)?;
        self.writer.whole(&self.reply).map(Bytes::from)
    }

    /// Takes the `events` that the observer of a chat has just passed on, and returns those for the
    /// client. If they cannot be translated, that becomes the observer's end.
    pub fn follow(&mut self, observer: &mut StreamObserver, events: &[u8]) -> Bytes {
        if let Err(fault) = self.feed(events, observer.end == Some(StreamEnd::Complete)) {
            observer.end = Some(StreamEnd::Untranslatable(fault));
        }
        self.events.take()
    }

    /// Ends a stream that has no backend left with these events of a chat.
    pub fn end_with(&mut self, events: &[u8]) -> Result<Bytes, Fault> {
        self.feed(events, true).map(|()| self.events.take())
    }

    /// Goes on from a stream that a backend wrote in the client's own API, and which had so many
    /// `tokens`. `None` if it did not stop in the middle of its text.
    pub fn take_over(mut self, transcript: &Transcript, tokens: u32) -> Option<Self> {
        let place = transcript.place().filter(|place| place.is_in_text)?;
        let (reply, text) = (&mut self.reply, transcript.text());
        if let Some(id) = &place.response_id {
            reply.id.clone_from(id);
        }
        reply.created_at = place.created_at.unwrap_or(reply.created_at);
        (reply.chunks, reply.bytes, self.sent_bytes) = (tokens, text.len(), Some(text.len()));
        reply.blocks.push(Block { id: place.item_id.clone(), text, ..Block::of(Kind::Text) });
        (self.stage, self.events.next_sequence_number) = (Stage::Begun, place.next_sequence_number);
        Some(self)
    }

    fn feed(&mut self, events: &[u8], are_last: bool) -> Result<(), Fault> {
        match self.stage {
            Stage::New => self.writer.begin(&self.reply, &mut self.events),
            Stage::Begun => {}
            Stage::Ended => return Ok(()),
        }
        // It stays so after a fault.
        self.stage = Stage::Ended;
        for data in sse::each_data(events).filter(|data| data.starts_with(b"{")) {
            let blocks = self.reply.blocks.len();
            self.add(&data)?;
            self.send_open_block();
            // Only a new block is a reason to look whether the open one is finished.
            while self.reply.blocks.len() > blocks
                && let [open, _, ..] = &self.reply.blocks[self.closed..]
                && self.sent_bytes.is_some()
                && !open.awaits_arguments()
            {
                self.close_block();
            }
        }
        if !are_last {
            self.stage = Stage::Begun;
            return Ok(());
        }
        self.reply.finish(self.closed)?;
        self.send_open_block();
        while self.closed < self.reply.blocks.len() {
            self.close_block();
        }
        self.writer.end(&self.reply, &mut self.events);
        Ok(())
    }

    fn add(&mut self, chat: &[u8]) -> Result<(), Fault> {
        match Json::object(chat) {
            Some(json) => self.reply.add(json, self.closed)?,
            None => {
                let mended = json::mend(chat);
                let json = Json::object(&mended).ok_or("sent an event that is not JSON")?;
                self.reply.add(json, self.closed)?;
            }
        }
        if self.reply.bytes > self.max_bytes {
            return Err("sent a reply over limits.max_reply");
        }
        Ok(())
    }

    /// A call is not opened until it has its name.
    fn send_open_block(&mut self) {
        let (writer, reply, events, at) =
            (&self.writer, &self.reply, &mut self.events, self.closed);
        let block =
            reply.blocks.get(at).filter(|block| !(block.is_call() && block.name.is_empty()));
        let Some(Block { text, .. }) = block else { return };
        let sent = self.sent_bytes.replace(text.len()).unwrap_or_else(|| {
            writer.open(reply, at, events);
            0
        });
        if let Some(new) = text.get(sent..).filter(|new| !new.is_empty()) {
            writer.delta(reply, at, new, events);
        }
    }

    fn close_block(&mut self) {
        self.writer.close(&self.reply, self.closed, &mut self.events);
        (self.closed, self.sent_bytes) = (self.closed + 1, None);
        self.send_open_block();
    }
}
