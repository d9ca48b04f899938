//! Compares the signs of wrong answers between two arms, or between a backend and its peers.
//!
//! Clients can bring about every sign, so replies are only compared with replies to the same
//! tenant, on the same API, to prompts of about the same length.

mod contrast;
mod peers;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

pub use contrast::{Contrast, Tally};
pub use peers::{Outlier, outliers};

use crate::{FinishReason, Outcome, Record, Role, Sign};

const SIGNS: usize = Sign::ALL.len();
/// Prompts are of about the same length within a factor of two to the power of one over this.
const BANDS_PER_DOUBLING: f32 = 2.0;
/// Engines with one template count this many tokens apart, as by a leading special token.
const SPARE_TOKENS: f32 = 2.0;
/// Prompt counts that are closer than this share are alike, however many tokens that is.
const LIKE_PROMPT_COUNTS: f32 = 0.03;

/// What one reply showed.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    stratum: Stratum,
    /// By sign: 1 or 0, or the logarithm of the tokens for a byte.
    values: [Option<f32>; SIGNS],
    prompt_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Stratum {
    /// A hash of its name.
    tenant: u32,
    endpoint: u8,
    band: u8,
}

impl Sign {
    /// Those that no healthy model shows much. The others only tell that two differ.
    pub const FAULTS: [Self; 3] = [Self::Empty, Self::Malformed, Self::Looped];

    /// Follows "replies that" or a count of replies.
    pub fn symptom(self) -> &'static str {
        match self {
            Self::Empty => "were empty",
            Self::Malformed => "had a tool call or JSON that did not parse or fit its schema",
            Self::Looped => "repeated themselves until their output limit",
            Self::CutOff => "were cut off at their output limit",
            Self::PromptCount => "had another count of prompt tokens",
        }
    }
}

impl Reading {
    /// `None` unless one backend that it was meant for wrote the whole reply.
    pub fn of(record: &Record) -> Option<Self> {
        let is_whole = record.outcome == Outcome::Ok && record.resumes == 0;
        if !is_whole || !record.endpoint.generates() || record.has_role(Role::Diverted) {
            return None;
        }
        let (quality, bytes) = (record.quality, record.quality.prompt_bytes.filter(|it| *it > 0));
        let tokens = record.prompt_tokens.filter(|count| !count.estimated && count.tokens > 0);
        let cut_off = record.finish_reason.map(|reason| reason == FinishReason::Length);
        let value = |sign: Sign| match sign {
            Sign::Empty => quality.empty.map(f32::from),
            Sign::Malformed => quality.malformed.map(f32::from),
            Sign::Looped => quality.looped.map(f32::from),
            Sign::CutOff => cut_off.map(f32::from),
            Sign::PromptCount => Some((tokens?.tokens as f32 / bytes? as f32).ln()),
        };
        Some(Self {
            stratum: Stratum {
                tenant: tenant_hash(record),
                endpoint: record.endpoint as u8,
                band: bytes.map_or(0, |bytes| ((bytes as f32).log2() * BANDS_PER_DOUBLING) as u8),
            },
            values: std::array::from_fn(|at| value(Sign::ALL[at])),
            prompt_tokens: tokens.map_or(0, |count| count.tokens),
        })
    }

    /// For a request that the router placed, and not chance. `None` in an experiment.
    pub fn in_pool(record: &Record) -> Option<Self> {
        let mut reading = Self::of(record).filter(|_| record.trial.is_none())?;
        // The router sends long prompts of one kind to the backend that has their prefix, and
        // kinds of text differ in their tokens for a byte.
        if record.quality.prompt_bytes > Some(Record::PREFIX_BLOCK_BYTES as u32) {
            reading.values[Sign::PromptCount as usize] = None;
        }
        // It also goes by the output limit.
        reading.values[Sign::CutOff as usize] = None;
        Some(reading)
    }

    /// One for a whole conversation: the means of its turns, and the prompt of the first.
    pub fn mean_of<'a>(turns: impl Iterator<Item = &'a Self> + Clone) -> Option<Self> {
        let mut mean = *turns.clone().next()?;
        for sign in Sign::ALL.iter().filter(|sign| **sign != Sign::PromptCount) {
            let seen = turns.clone().filter_map(|turn| turn.value(*sign));
            let count = seen.clone().count();
            mean.values[*sign as usize] = (count > 0).then(|| seen.sum::<f32>() / count as f32);
        }
        Some(mean)
    }

    pub fn value(&self, sign: Sign) -> Option<f32> {
        self.values[sign as usize]
    }

    /// A smaller difference is no sign of anything.
    fn tolerance(&self, sign: Sign) -> f32 {
        match sign {
            Sign::PromptCount => {
                (SPARE_TOKENS / self.prompt_tokens.max(1) as f32).max(LIKE_PROMPT_COUNTS)
            }
            // Healthy engines word their replies differently.
            Sign::CutOff => 0.1,
            Sign::Empty | Sign::Malformed | Sign::Looped => 0.02,
        }
    }
}

/// Tells tenants apart in little memory.
pub fn tenant_hash(record: &Record) -> u32 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(&record.tenant) as u32
}
