//! Seeded multi-turn conversations, which share a few long system prompts.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::prose::sentences;

// A sentence has seven words, so the longest conversation is about 4,500 words.
const SYSTEM_PROMPTS: usize = 4;
const SYSTEM_SENTENCES: RangeInclusive<usize> = 120..=320;
const QUESTION_SENTENCES: RangeInclusive<usize> = 2..=18;
const TURNS: RangeInclusive<usize> = 2..=6;
const REPLY_TOKENS: RangeInclusive<u32> = 40..=240;
const THINK_MS: RangeInclusive<u64> = 500..=3_000;

#[derive(Debug, PartialEq)]
pub(crate) struct Conversation {
    pub id: u64,
    pub system_prompt: Arc<str>,
    pub turns: Vec<Turn>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Turn {
    pub question: String,
    pub reply_tokens: u32,
    /// The pause after the reply, if another turn follows.
    pub think_time: Duration,
}

pub(crate) struct Generator {
    rng: Rng,
    system_prompts: [Arc<str>; SYSTEM_PROMPTS],
}

impl Generator {
    pub fn new(mut rng: Rng) -> Self {
        let system_prompts = std::array::from_fn(|_| text(&mut rng, SYSTEM_SENTENCES).into());
        Self { rng, system_prompts }
    }

    pub fn conversation(&mut self) -> Conversation {
        let rng = &mut self.rng;
        Conversation {
            id: rng.u64(..),
            system_prompt: Arc::clone(&self.system_prompts[rng.usize(..SYSTEM_PROMPTS)]),
            turns: (0..rng.usize(TURNS))
                .map(|_| Turn {
                    question: text(rng, QUESTION_SENTENCES),
                    reply_tokens: rng.u32(REPLY_TOKENS),
                    think_time: Duration::from_millis(rng.u64(THINK_MS)),
                })
                .collect(),
        }
    }
}

fn text(rng: &mut Rng, length: RangeInclusive<usize>) -> String {
    let count = rng.usize(length);
    sentences(rng, count)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn sample(seed: u64) -> Vec<Conversation> {
        let mut generator = Generator::new(Rng::with_seed(seed));
        (0..50).map(|_| generator.conversation()).collect()
    }

    #[test]
    fn the_seed_decides_everything() {
        assert!(sample(1) == sample(1));
        assert!(sample(1) != sample(2));
    }

    #[test]
    fn conversations_share_system_prompts_and_nothing_else() {
        let all = sample(1);
        let prompts: HashSet<_> = all.iter().map(|chat| &chat.system_prompt).collect();
        let openings: HashSet<_> = all.iter().map(|chat| &chat.turns[0].question).collect();
        assert_eq!((prompts.len(), openings.len()), (SYSTEM_PROMPTS, all.len()));
        assert!(prompts.iter().all(|prompt| prompt.split(' ').count() > 800));
    }
}
