//! A generation as its engine understood it, and the reply that it will get.

use crate::call::Call;
use crate::fault::Fault;
use crate::model::Request;
use crate::tokens::{self, Token};

const UNNAMED_LENGTHS: std::ops::RangeInclusive<u32> = 16..=256;

const VOCABULARY: &str = "the a of and to in is that it for with as on each every some more less \
    first last next small large quick slow answer question reason result change system request \
    time value point case part way step plan idea works gives takes needs shows keeps makes helps \
    follows depends often rarely also then because while when after before between without";

static WORDS: std::sync::LazyLock<Vec<&str>> =
    std::sync::LazyLock::new(|| VOCABULARY.split_whitespace().collect());

/// What a face makes of a call.
pub(crate) struct Order {
    pub reply_id: String,
    /// The model's name in the reply.
    pub model: String,
    pub prompt: Vec<Token>,
    pub max_tokens: Option<u32>,
    pub cache_salt: u64,
    /// Whether output may run past the context, pushing older tokens out.
    pub shifts_context: bool,
}

/// Everything about a reply that is known before the engine runs.
pub(crate) struct Job {
    pub id: String,
    pub model: String,
    pub created: u64,
    pub is_chat: bool,
    pub include_usage: bool,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub finish_reason: &'static str,
    text_seed: u64,
}

impl Job {
    /// The order's prompt must fit the context.
    pub fn plan(
        number: u64,
        call: &Call,
        order: Order,
        is_chat: bool,
        context: u32,
    ) -> Result<(Self, Request), Fault> {
        let mut tokens = order.prompt;
        let prompt_tokens = tokens.len() as u32;
        let text_seed = tokens::digest(0, &tokens);
        let wanted = match order.max_tokens {
            Some(limit) => limit,
            None => call
                .marked_length()?
                .unwrap_or_else(|| fastrand::Rng::with_seed(text_seed).u32(UNNAMED_LENGTHS)),
        };
        let room = context.saturating_sub(if order.shifts_context { 1 } else { prompt_tokens });
        let output_tokens = wanted.min(room);
        let was_cut = order.max_tokens.is_some() || wanted > room;
        let options = call.stream_options.as_ref();
        let job = Self {
            id: order.reply_id,
            model: order.model,
            created: unix_seconds(),
            is_chat,
            include_usage: options.is_some_and(|options| options.include_usage == Some(true)),
            prompt_tokens,
            output_tokens,
            finish_reason: if was_cut { "length" } else { "stop" },
            text_seed,
        };

        // The step model cannot shift, so it is given only as much prompt as leaves room.
        let kept = prompt_tokens.min(context - output_tokens);
        tokens.truncate(kept as usize);
        tokens.extend((0..output_tokens).map(|index| tokens::word(job.word(index))));
        let block_hashes = tokens::block_hashes(order.cache_salt, &tokens);
        Ok((job, Request { id: number, prompt_tokens: kept, output_tokens, block_hashes }))
    }

    /// The text of one output token, in two parts: any space before it, and its word.
    pub fn piece(&self, index: u32) -> [&'static str; 2] {
        [if self.is_chat && index == 0 { "" } else { " " }, self.word(index)]
    }

    pub fn text(&self) -> String {
        (0..self.output_tokens).flat_map(|index| self.piece(index)).collect()
    }

    fn word(&self, index: u32) -> &'static str {
        let draw = tokens::digest(self.text_seed, &[index.into()]);
        WORDS[(draw % WORDS.len() as u64) as usize]
    }
}

pub(crate) fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
