//! A chat's reply so far, as the run of blocks that Messages and Responses both have.

use tailwise_core::{Endpoint, FinishReason};

use crate::Usage;
use crate::event::Event;
use crate::json::Json;
use crate::translate::reading::{member, word};

/// Far more than the calls of any reply, and the texts between them.
const MAX_BLOCKS: usize = 1024;
/// A shorter id is a counter that starts again in each reply, as TGI's does. Clients match results
/// to calls over a whole conversation.
const MIN_CALL_ID_BYTES: usize = 8;

/// What a backend did that has no counterpart in the client's API.
pub(in crate::translate) type Fault = &'static str;

pub(in crate::translate) struct Reply {
    pub id: String,
    /// Makes the ids of its parts unique.
    pub nonce: u128,
    pub model: String,
    pub created_at: u64,
    pub blocks: Vec<Block>,
    pub finish_reason: Option<FinishReason>,
    /// The stop string that ended it, if the engine tells.
    pub matched_stop: Option<String>,
    pub usage: Usage,
    pub reasoning_tokens: Option<u32>,
    /// The chunks with output, each of which had a token at least.
    pub chunks: u32,
    /// Of the blocks.
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::translate) enum Kind {
    Reasoning,
    Text,
    Refusal,
    /// With its index among the chat's calls.
    Call(u32),
}

pub(in crate::translate) struct Block {
    pub kind: Kind,
    /// A call's, or that of the item which another backend began. Otherwise it is empty.
    pub id: String,
    /// A call's tool.
    pub name: String,
    /// For a call, its arguments.
    pub text: String,
    /// The reply was stopped in the middle of it.
    pub is_cut: bool,
}

impl Block {
    pub fn of(kind: Kind) -> Self {
        let (id, name, text) = Default::default();
        Self { kind, id, name, text, is_cut: false }
    }

    pub fn is_call(&self) -> bool {
        matches!(self.kind, Kind::Call(_))
    }

    /// The arguments of parallel calls may come interleaved.
    pub fn awaits_arguments(&self) -> bool {
        self.is_call() && Json::object(self.text.as_bytes()).is_none()
    }
}

impl Reply {
    pub fn is_cut(&self) -> bool {
        matches!(self.finish_reason, Some(FinishReason::Length | FinishReason::ContentFilter))
    }

    /// Takes a stream's chunk, or a whole reply. The first `closed` blocks can no longer change.
    pub fn add(&mut self, json: Json<'_>, closed: usize) -> Result<(), Fault> {
        let choice = member(json, "choices").elements().next().unwrap_or(Json::NULL);
        let (output, before) = (choice.get("delta").or(choice.get("message")), self.bytes);
        let output = output.unwrap_or(Json::NULL);
        // Some engines send the reasoning under both names.
        let reasoning = output.get("reasoning_content").filter(|text| !text.is_blank());
        self.add_text(Kind::Reasoning, reasoning.or(output.get("reasoning")))?;
        self.add_text(Kind::Text, output.get("content"))?;
        self.add_text(Kind::Refusal, output.get("refusal"))?;
        for (at, call) in (0..).zip(member(output, "tool_calls").elements()) {
            self.add_call(call, member(call, "index").count().unwrap_or(at), closed)?;
        }
        self.chunks = self.chunks.saturating_add((self.bytes > before).into());

        let usage = json.get("usage");
        if usage.or(choice.get("finish_reason")).is_some()
            && let Some(event) = Event::read(Endpoint::Chat, json.raw().as_bytes())
        {
            self.usage = event.usage.or(self.usage);
            self.finish_reason = event.finish_reason.or(self.finish_reason);
            let details = usage.and_then(|usage| usage.get("completion_tokens_details"));
            let reasoned = details.and_then(|details| details.get("reasoning_tokens")?.count());
            self.reasoning_tokens = reasoned.or(self.reasoning_tokens);
            // vLLM's name and SGLang's.
            let stop =
                choice.get("stop_reason").or(choice.get("matched_stop")).and_then(Json::text);
            self.matched_stop = stop.map(Into::into).or(self.matched_stop.take());
        }
        Ok(())
    }

    /// Call it once nothing more will be added.
    pub fn finish(&mut self, closed: usize) -> Result<(), Fault> {
        let (is_cut, count) = (self.is_cut(), self.blocks.len());
        for (at, block) in self.blocks.iter_mut().enumerate().skip(closed) {
            let is_unfinished =
                if block.is_call() { block.awaits_arguments() } else { at + 1 == count };
            block.is_cut = is_cut && is_unfinished;
            if block.is_call() && block.name.is_empty() {
                return Err("sent a tool call without a name");
            } else if block.is_call() && !block.is_cut && block.text.trim().is_empty() {
                block.text += "{}";
            }
        }
        Ok(())
    }

    fn add_text(&mut self, kind: Kind, text: Option<Json<'_>>) -> Result<(), Fault> {
        let Some(text) = text.filter(|text| !text.is_blank()) else { return Ok(()) };
        let text = text.text().ok_or("sent content that is not text")?;
        self.bytes += text.len();
        match self.blocks.last_mut().filter(|last| last.kind == kind) {
            Some(last) => last.text += &text,
            None => self.push(Block { text: text.into(), ..Block::of(kind) })?,
        }
        Ok(())
    }

    fn add_call(&mut self, call: Json<'_>, index: u32, closed: usize) -> Result<(), Fault> {
        let (function, kind) = (member(call, "function"), Kind::Call(index));
        let name = word(function, "name");
        // TGI sends an object.
        let arguments = function.get("arguments").map(|it| it.text().unwrap_or(it.raw().into()));
        let arguments = arguments.unwrap_or_default();
        // Some engines give every call the same index, and some repeat the name in every chunk.
        let id = Some(word(call, "id")).filter(|id| id.len() >= MIN_CALL_ID_BYTES);
        let is_another = |earlier: &Block| match &id {
            _ if name.is_empty() || earlier.name.is_empty() => false,
            Some(id) => *id != earlier.id,
            None => name != earlier.name || (!arguments.is_empty() && !earlier.awaits_arguments()),
        };
        let earlier = self.blocks.iter().rposition(|block| block.kind == kind);
        self.bytes += arguments.len();
        match earlier.filter(|at| !is_another(&self.blocks[*at])) {
            Some(at) if at < closed && arguments.trim().is_empty() => {}
            Some(at) if at < closed => return Err("sent more arguments for a finished tool call"),
            Some(at) => {
                let block = &mut self.blocks[at];
                block.text += &arguments;
                if block.name.is_empty() {
                    self.bytes += name.len();
                    block.name = name;
                }
            }
            None => {
                let own = || format!("call_{:024x}{:x}", self.nonce >> 32, self.blocks.len());
                let id = id.unwrap_or_else(own);
                self.bytes += id.len() + name.len();
                self.push(Block { id, name, text: arguments.into(), ..Block::of(kind) })?;
            }
        }
        Ok(())
    }

    fn push(&mut self, block: Block) -> Result<(), Fault> {
        if self.blocks.len() >= MAX_BLOCKS {
            return Err("sent a reply with over 1,024 parts");
        }
        self.blocks.push(block);
        Ok(())
    }
}
