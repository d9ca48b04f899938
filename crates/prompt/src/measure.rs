//! One walk over a prompt gives its size and its chain of block hashes.

use tailwise_core::Record;
use tailwise_protocol::{Piece, PromptReader, RequestView, Stretch, read_prompt};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::characters::{add_characters, count_words};
use crate::shape::{Feature, Shape};
use crate::{TenantMemo, Tokenizer};

/// About 64 tokens of English, which is vLLM's block.
const BLOCK_BYTES: usize = 256;
/// About a million tokens. Anything further in is counted and not hashed.
const MAX_BLOCKS: usize = 16_384;

/// A stretch of the prompt. Blocks also end where a message does, so a later turn extends the
/// chain of the turn before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    /// Covers this block and all before it.
    pub hash: u64,
    /// The share of the prompt's tokens that lie before this block's end.
    pub end: f32,
}

/// What routing knows of a prompt. It holds no text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    pub blocks: Vec<Block>,
    /// XORed into every hash. XORing it again gives the hash for an engine that ignores salts.
    pub salt: u64,
    /// How many blocks come before the first message that is not a system prompt.
    pub preamble_blocks: usize,
    /// The chain's hash at the end of the first user message, which every turn shares.
    pub opening: Option<u64>,
    /// The chain in the coarser blocks that the journal keeps.
    pub replay_hashes: Vec<u64>,
    /// The length of all that was hashed.
    pub bytes: u32,
    /// Its last message is the assistant's, which some engines continue.
    pub has_prefill: bool,
    /// More than one in a batch of prompts or of embedding inputs.
    pub inputs: u32,
    /// The longest input's share of the tokens: the part that must fit the context.
    pub longest_input: f32,
    /// How many of its bare prompts or embedding inputs have anything in them.
    pub filled_inputs: u32,
    /// Zero unless the prompt came as token ids.
    pub token_ids: u32,
    /// A lower bound under any tokenizer and template, so it is safe to refuse a request by it.
    pub least: LeastTokens,
    /// The engine may count input that the gateway cannot see, so its count is not learnt from.
    pub has_unseen_parts: bool,
    pub(crate) shape: Shape,
}

/// Counted by the tokenizer, or as one for each word. What a template may leave out is left out:
/// tools, media and the assistant's own turns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeastTokens {
    pub in_all: u32,
    pub in_one_input: u32,
}

impl Prompt {
    /// A prompt known only by its length and a hash for each `block_tokens`, as in a trace.
    pub fn from_hashes(
        tokens: u32,
        block_tokens: u32,
        hashes: impl IntoIterator<Item = u64>,
    ) -> Self {
        let block = |(hash, nth): (u64, u32)| Block {
            hash,
            end: (nth as f32 * block_tokens as f32 / tokens as f32).min(1.0),
        };
        let blocks = hashes.into_iter().zip(1..).map(block).collect();
        let least = LeastTokens { in_all: tokens, in_one_input: tokens };
        Self { blocks, inputs: 1, longest_input: 1.0, token_ids: tokens, least, ..Self::default() }
    }

    pub fn has_tools(&self) -> bool {
        self.shape[Feature::HasTools] > 0.0
    }

    pub fn has_media(&self) -> bool {
        self.shape[Feature::Media] > 0.0
    }

    /// Some of its text was counted without a tokenizer.
    pub fn is_estimate(&self) -> bool {
        self.shape.is_estimate()
    }

    pub fn measure(request: &RequestView<'_>, tokenizer: Option<&Tokenizer>) -> Self {
        Self::measure_past(None, request, tokenizer)
    }

    pub(crate) fn measure_past(
        memo: Option<TenantMemo<'_>>,
        request: &RequestView<'_>,
        tokenizer: Option<&Tokenizer>,
    ) -> Self {
        let mut walk = Walk { tokenizer, memo, ..Walk::default() };
        walk.state.prompt.shape[Feature::IsChat] = f64::from(request.endpoint.converses());
        walk.state.prompt.has_unseen_parts =
            request.continues.is_some() || request.unseen_input().is_some();
        read_prompt(request, &mut walk);
        walk.finish()
    }
}

#[derive(Default)]
struct Walk<'a> {
    tokenizer: Option<&'a Tokenizer>,
    memo: Option<TenantMemo<'a>>,
    state: State,
    blocks: Vec<Block>,
    replay_hashes: Vec<u64>,
    /// Token ids never come in a stretch, or before one.
    pending_ids: Vec<u8>,
}

/// All that a walk has found besides its lists.
#[derive(Clone, Default, PartialEq)]
struct State {
    /// Its lists stay empty until the walk ends.
    prompt: Prompt,
    chain: u64,
    hashed_bytes: usize,
    in_user_message: bool,
    in_assistant_message: bool,
    least_in_input: u32,
    input_is_filled: bool,
    past_preamble: bool,
    /// In tokens, like each block's `end` until the total is known.
    input_start: f64,
    longest_input: f64,
}

/// Where a walk stands, in short. With its [`State`], this is all that decides what a stretch adds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Position {
    tokenizer: Option<u64>,
    salted_chain: u64,
    blocks: usize,
    replay_hashes: usize,
}

/// What one stretch did to a walk.
pub(crate) struct Step {
    before: State,
    after: State,
    blocks: Box<[Block]>,
    replay_hashes: Box<[u64]>,
}

impl Step {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.blocks) + size_of_val(&*self.replay_hashes)
    }
}

impl PromptReader for Walk<'_> {
    fn take_stretch(&mut self, stretch: Stretch<'_>, walk: impl FnOnce(&mut Self)) {
        let digest = self.memo.and_then(|memo| memo.digest(stretch));
        let Some((memo, digest)) = self.memo.zip(digest) else { return walk(self) };
        let from = Position {
            tokenizer: self.tokenizer.map(|tokenizer| tokenizer.id),
            salted_chain: self.state.chain ^ self.state.prompt.salt,
            blocks: self.blocks.len(),
            replay_hashes: self.replay_hashes.len(),
        };
        if let Some(step) = memo.step(digest, from).filter(|step| step.before == self.state) {
            self.state = step.after.clone();
            self.blocks.extend_from_slice(&step.blocks);
            return self.replay_hashes.extend_from_slice(&step.replay_hashes);
        }
        let before = self.state.clone();
        walk(self);
        let blocks = self.blocks[from.blocks..].into();
        let replay_hashes = self.replay_hashes[from.replay_hashes..].into();
        let after = self.state.clone();
        memo.add_step(digest, from, Step { before, after, blocks, replay_hashes });
    }

    fn take(&mut self, piece: Piece<'_>) {
        self.state.input_is_filled |= matches!(piece, Piece::Text(text) if !text.is_empty())
            || matches!(piece, Piece::TokenId(_));
        match piece {
            Piece::Salt(salt) => self.state.prompt.salt = xxh3_64_with_seed(salt.as_bytes(), 1),
            Piece::Tools(tools) => {
                let before = self.tokens();
                let mut own = Shape::default();
                count_text(self.tokenizer, tools, &mut own);
                self.state.prompt.shape[Feature::ToolTokens] += own.rough_tokens();
                self.state.prompt.shape[Feature::HasTools] = 1.0;
                self.mark(2, "");
                self.hash_blocks(tools.as_bytes(), before);
            }
            Piece::Message(role) => self.start_message(role),
            Piece::Input => {
                self.end_input();
                self.state.prompt.inputs = self.state.prompt.inputs.saturating_add(1);
                self.state.prompt.shape[Feature::Inputs] += 1.0;
                self.mark(4, "");
            }
            Piece::Text(text) => {
                let before = self.tokens();
                let exact = count_text(self.tokenizer, text, &mut self.state.prompt.shape);
                if !self.state.in_assistant_message {
                    self.add_least(exact.unwrap_or_else(|| count_words(text)));
                }
                self.hash_blocks(text.as_bytes(), before);
            }
            Piece::Billing(_) => {}
            Piece::TemplateInput(text) => {
                count_text(self.tokenizer, text, &mut self.state.prompt.shape);
                self.state.prompt.has_unseen_parts |= text.len() > BLOCK_BYTES;
            }
            Piece::ToolCall => {
                self.state.in_assistant_message = true;
                self.state.prompt.shape[Feature::ToolCalls] += 1.0;
                self.mark(5, "");
            }
            Piece::Reasoning(text) => {
                self.state.prompt.shape[Feature::ReasoningTokens] += text.len() as f64 / 4.0;
            }
            Piece::Media(identity) => {
                self.state.prompt.shape[Feature::Media] += 1.0;
                self.mark(6, identity);
                self.end_block(Record::PREFIX_BLOCK_BYTES, self.tokens());
            }
            Piece::TokenId(id) => {
                self.state.prompt.token_ids = self.state.prompt.token_ids.saturating_add(1);
                self.state.prompt.shape[Feature::Tokens] += 1.0;
                self.add_least(1);
                self.pending_ids.extend(id.to_le_bytes());
                if self.pending_ids.len() == BLOCK_BYTES {
                    self.hash_ids();
                }
            }
        }
    }
}

impl Walk<'_> {
    fn tokens(&self) -> f64 {
        self.state.prompt.shape.rough_tokens()
    }

    fn add_least(&mut self, tokens: usize) {
        let (least, tokens) = (&mut self.state.prompt.least, tokens.try_into().unwrap_or(u32::MAX));
        self.state.least_in_input = self.state.least_in_input.saturating_add(tokens);
        least.in_all = least.in_all.saturating_add(tokens);
        least.in_one_input = least.in_one_input.max(self.state.least_in_input);
    }

    fn start_message(&mut self, role: &str) {
        self.end_message();
        let is_system = matches!(role, "system" | "developer");
        if self.state.prompt.shape[Feature::Messages] == 0.0 && !is_system {
            self.state.prompt.shape[Feature::LacksSystem] = 1.0;
        }
        if !is_system && !std::mem::replace(&mut self.state.past_preamble, true) {
            self.state.prompt.preamble_blocks = self.blocks.len();
        }
        self.state.prompt.shape[Feature::Messages] += 1.0;
        (self.state.in_user_message, self.state.in_assistant_message) =
            (role == "user", role == "assistant");
        self.mark(3, role);
    }

    fn end_message(&mut self) {
        if self.state.in_user_message {
            self.state.prompt.opening.get_or_insert(self.state.chain ^ self.state.prompt.salt);
        }
    }

    fn end_input(&mut self) {
        self.hash_ids();
        self.state.prompt.filled_inputs +=
            u32::from(std::mem::take(&mut self.state.input_is_filled));
        let end = self.tokens();
        self.state.longest_input = self.state.longest_input.max(end - self.state.input_start);
        (self.state.input_start, self.state.least_in_input) = (end, 0);
    }

    /// Folds structure into the chain. `kind` keeps it apart from text of the same spelling.
    fn mark(&mut self, kind: u64, name: &str) {
        self.state.chain = xxh3_64_with_seed(name.as_bytes(), self.state.chain ^ kind);
    }

    fn hash_ids(&mut self) {
        if !self.pending_ids.is_empty() {
            self.state.chain = xxh3_64_with_seed(&self.pending_ids, self.state.chain ^ 7);
            self.end_block(self.pending_ids.len(), self.tokens());
            self.pending_ids.clear();
        }
    }

    /// Spreads the tokens that were counted since `before` evenly over `bytes`.
    fn hash_blocks(&mut self, bytes: &[u8], before: f64) {
        let per_byte = (self.tokens() - before) / bytes.len() as f64;
        let mut end = before;
        for block in bytes.chunks(BLOCK_BYTES) {
            end += per_byte * block.len() as f64;
            self.state.chain = xxh3_64_with_seed(block, self.state.chain);
            self.end_block(block.len(), end);
        }
    }

    fn end_block(&mut self, bytes: usize, end: f64) {
        if self.blocks.len() < MAX_BLOCKS {
            let hash = self.state.chain ^ self.state.prompt.salt;
            self.blocks.push(Block { hash, end: end as f32 });
            self.state.hashed_bytes += bytes;
            if self.state.hashed_bytes / Record::PREFIX_BLOCK_BYTES > self.replay_hashes.len() {
                self.replay_hashes.push(hash);
            }
        }
    }

    fn finish(mut self) -> Prompt {
        self.end_message();
        self.end_input();
        let total = self.tokens().max(f64::MIN_POSITIVE);
        let Self { blocks, replay_hashes, .. } = self;
        let mut prompt = Prompt { blocks, replay_hashes, ..self.state.prompt };
        prompt.has_prefill = self.state.in_assistant_message;
        prompt.bytes = self.state.hashed_bytes as u32;
        prompt.inputs = prompt.inputs.max(1);
        prompt.longest_input = (self.state.longest_input / total) as f32;
        for block in &mut prompt.blocks {
            block.end = (f64::from(block.end) / total).min(1.0) as f32;
        }
        let last = prompt.blocks.last().map(|block| block.hash);
        prompt.replay_hashes.extend(last.filter(|last| prompt.replay_hashes.last() != Some(last)));
        prompt
    }
}

/// Returns the tokenizer's count, if there is one.
fn count_text(tokenizer: Option<&Tokenizer>, text: &str, shape: &mut Shape) -> Option<usize> {
    let exact = tokenizer.and_then(|tokenizer| tokenizer.count(text));
    match exact {
        Some(tokens) => shape[Feature::Tokens] += tokens as f64,
        None => add_characters(text, shape),
    }
    exact
}
