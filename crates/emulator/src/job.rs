//! A generation as its engine understood it, and the reply that it will get.

use std::sync::Arc;

use crate::call::Call;
use crate::fault::Fault;
use crate::model::Request;
use crate::script::Rule;
use crate::tokens::{self, Token};

const UNNAMED_LENGTHS: std::ops::RangeInclusive<u32> = 16..=256;

const VOCABULARY: &str = "the a of and to in is that it for with as on each every some more less \
    first last next small large quick slow answer question reason result change system request \
    time value point case part way step plan idea works gives takes needs shows keeps makes helps \
    follows depends often rarely also then because while when after before between without";

static WORDS: std::sync::LazyLock<Vec<&str>> =
    std::sync::LazyLock::new(|| VOCABULARY.split_whitespace().collect());

/// A call as one engine interprets it.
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
    /// Makes the ids of the reply's parts unique.
    pub nonce: u64,
    text_seed: u64,
    /// How many of the reply's tokens the request already had.
    prefilled: u32,
    rule: Option<Arc<Rule>>,
}

impl Job {
    /// The order's prompt must fit the context.
    pub fn plan(
        number: u64,
        call: &Call,
        order: Order,
        rule: Option<Arc<Rule>>,
        is_chat: bool,
        context: u32,
    ) -> Result<(Self, Request), Fault> {
        let mut tokens = order.prompt;
        let prompt_tokens = tokens.len() as u32;
        // An engine that ignores a prefill has opened a new reply after it.
        let is_continued = !tokens.ends_with(&tokens::reply_opening());
        let prefilled =
            call.prefill_length().filter(|_| is_continued).unwrap_or(0).min(prompt_tokens);
        let text_seed = tokens::digest(0, &tokens[..(prompt_tokens - prefilled) as usize]);
        let rule = rule.filter(|rule| rule.pieces.len() > prefilled as usize);
        let wanted = match (&rule, order.max_tokens) {
            (Some(rule), _) => rule.pieces.len() as u32 - prefilled,
            (None, Some(limit)) => limit,
            (None, None) => call
                .marked_length()?
                .unwrap_or_else(|| fastrand::Rng::with_seed(text_seed).u32(UNNAMED_LENGTHS))
                .saturating_sub(prefilled)
                .max(1),
        };
        let room = context.saturating_sub(if order.shifts_context { 1 } else { prompt_tokens });
        let output_tokens = wanted.min(room).min(order.max_tokens.unwrap_or(u32::MAX));
        let finish_reason = match &rule {
            _ if output_tokens < wanted => "length",
            None if order.max_tokens.is_some() => "length",
            Some(rule) if rule.tool.is_some() => "tool_calls",
            _ => "stop",
        };
        let options = call.stream_options.as_ref();
        let job = Self {
            id: order.reply_id,
            model: order.model,
            created: unix_seconds(),
            is_chat,
            include_usage: options.is_some_and(|options| options.include_usage == Some(true)),
            prompt_tokens,
            output_tokens,
            finish_reason,
            nonce: fastrand::u64(..),
            text_seed,
            prefilled,
            rule,
        };

        // The step model has no context shift, so the prompt is cut to leave room for the output.
        let kept = prompt_tokens.min(context - output_tokens);
        tokens.truncate(kept as usize);
        tokens.extend((0..output_tokens).map(|index| tokens::word(job.piece(index)[1].trim_end())));
        let block_hashes = tokens::block_hashes(order.cache_salt, &tokens);
        Ok((job, Request { id: number, prompt_tokens: kept, output_tokens, block_hashes }))
    }

    /// The text of one output token, in two parts: any space before it, and its word.
    pub fn piece(&self, index: u32) -> [&str; 2] {
        let index = self.prefilled + index;
        match &self.rule {
            Some(rule) => ["", &rule.pieces[index as usize]],
            None => [if self.is_chat && index == 0 { "" } else { " " }, self.word(index)],
        }
    }

    /// Filler needs no escaping in JSON.
    pub fn is_filler(&self) -> bool {
        self.rule.is_none()
    }

    /// The tool whose arguments the text is. A call that was cut short is only text.
    pub fn tool(&self) -> Option<&str> {
        self.rule.as_ref()?.tool.as_deref().filter(|_| self.finish_reason == "tool_calls")
    }

    pub fn call_id(&self) -> String {
        format!("call_{:016x}", self.nonce)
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
