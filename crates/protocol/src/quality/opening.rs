//! How far two replies to one request agree.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// Sound replies part sooner or later, so only so many words of each are compared.
const MAX_WORDS: usize = 128;

/// Hashes of a reply's first words.
#[derive(Debug)]
pub struct Opening(Vec<u32>);

impl Opening {
    pub(super) fn of(texts: impl Iterator<Item = String>) -> Self {
        let hash =
            |word: &str| BuildHasherDefault::<DefaultHasher>::default().hash_one(word) as u32;
        let mut hashes = Vec::new();
        for text in texts.map(|text| text.to_lowercase()) {
            // Chinese and Japanese have no spaces, so each character counts as a word.
            let words = text.split(|it: char| !it.is_alphanumeric());
            let words = words.flat_map(|word| word.split_inclusive(|it| it >= '\u{3000}'));
            hashes.extend(words.map(hash).take(MAX_WORDS - hashes.len()));
        }
        Self(hashes)
    }

    /// The share of their words that both have in the same order, from 0 to 1. It is the F-measure
    /// of their longest common subsequence, known as ROUGE-L.
    pub fn agreement(&self, other: &Self) -> f64 {
        let mut common = vec![0u16; other.0.len() + 1];
        for own in &self.0 {
            let mut diagonal = 0;
            for (at, others) in other.0.iter().enumerate() {
                let best =
                    if own == others { diagonal + 1 } else { common[at].max(common[at + 1]) };
                diagonal = std::mem::replace(&mut common[at + 1], best);
            }
        }
        match self.0.len() + other.0.len() {
            0 => 1.0,
            words => 2.0 * f64::from(common[other.0.len()]) / words as f64,
        }
    }
}
