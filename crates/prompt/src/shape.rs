//! The things in a prompt that cost tokens, and what each is thought to cost at first.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy)]
pub(crate) enum Feature {
    /// Tokens counted by a tokenizer. Without one, the kinds of character below stand in.
    Tokens,
    Lowercase,
    Uppercase,
    /// j, k, q, x and z, counted a second time. Text with many is not English, and takes more
    /// tokens.
    RareLetters,
    /// Where case or digits split a word, as in identifiers, hashes and base64.
    WordSplits,
    Spaces,
    /// Spaces before a space. Some vocabularies merge them and some do not.
    Indentation,
    Digits,
    Symbols,
    AccentedLatin,
    Greek,
    Cyrillic,
    Arabic,
    OtherTwoBytes,
    Devanagari,
    /// Quotes, dashes, arrows, mathematics and box drawing.
    Typography,
    KanaAndWidePunctuation,
    Han,
    Hangul,
    OtherThreeBytes,
    /// Mostly emoji.
    FourBytes,
    /// Apart from the text, because a template may rewrite the definitions or drop them. This and
    /// all that follow depend on the template.
    ToolTokens,
    HasTools,
    ToolCalls,
    ReasoningTokens,
    Media,
    Messages,
    /// The template's fixed opening and ending.
    IsChat,
    /// Some templates supply a system prompt of their own.
    LacksSystem,
    /// Bare prompts, which get a start token or, on Ollama, a whole template.
    Inputs,
}

pub(crate) const FEATURES: usize = Feature::Inputs as usize + 1;

/// Tokens for one of each feature, and the standard deviation of that across models. For a script
/// that small vocabularies spell out byte by byte, two deviations reach a token a byte.
pub(crate) const PRIOR: [(f64, f64); FEATURES] = {
    let mut prior = [(0.0, 0.0); FEATURES];
    prior[Feature::Tokens as usize] = (1.0, 0.02);
    prior[Feature::Lowercase as usize] = (0.12, 0.03);
    prior[Feature::Uppercase as usize] = (0.4, 0.2);
    prior[Feature::RareLetters as usize] = (0.4, 0.4);
    prior[Feature::WordSplits as usize] = (0.8, 0.4);
    prior[Feature::Spaces as usize] = (0.45, 0.12);
    prior[Feature::Indentation as usize] = (0.2, 0.4);
    prior[Feature::Digits as usize] = (0.7, 0.3);
    prior[Feature::Symbols as usize] = (0.7, 0.25);
    prior[Feature::AccentedLatin as usize] = (1.5, 0.7);
    prior[Feature::Greek as usize] = (0.9, 0.55);
    prior[Feature::Cyrillic as usize] = (0.7, 0.5);
    prior[Feature::Arabic as usize] = (0.9, 0.55);
    prior[Feature::OtherTwoBytes as usize] = (1.0, 0.5);
    prior[Feature::Devanagari as usize] = (1.3, 0.85);
    prior[Feature::Typography as usize] = (1.4, 0.8);
    prior[Feature::KanaAndWidePunctuation as usize] = (1.0, 0.6);
    prior[Feature::Han as usize] = (1.4, 0.8);
    prior[Feature::Hangul as usize] = (1.5, 0.8);
    prior[Feature::OtherThreeBytes as usize] = (1.5, 0.8);
    prior[Feature::FourBytes as usize] = (2.5, 0.8);
    prior[Feature::ToolTokens as usize] = (1.1, 0.5);
    prior[Feature::HasTools as usize] = (40.0, 60.0);
    prior[Feature::ToolCalls as usize] = (12.0, 12.0);
    prior[Feature::ReasoningTokens as usize] = (0.3, 0.5);
    prior[Feature::Media as usize] = (700.0, 600.0);
    prior[Feature::Messages as usize] = (5.0, 2.0);
    prior[Feature::IsChat as usize] = (3.0, 12.0);
    prior[Feature::LacksSystem as usize] = (0.0, 15.0);
    prior[Feature::Inputs as usize] = (1.0, 8.0);
    prior
};

/// How much of each feature a prompt has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shape(pub [f64; FEATURES]);

impl Shape {
    /// The count before anything is learnt.
    pub fn rough_tokens(&self) -> f64 {
        self.0.iter().zip(PRIOR).map(|(amount, (tokens, _))| amount * tokens).sum()
    }

    pub fn is_estimate(&self) -> bool {
        self.0[Feature::Lowercase as usize..=Feature::FourBytes as usize].iter().any(|n| *n > 0.0)
    }
}

impl Index<Feature> for Shape {
    type Output = f64;

    fn index(&self, feature: Feature) -> &f64 {
        &self.0[feature as usize]
    }
}

impl IndexMut<Feature> for Shape {
    fn index_mut(&mut self, feature: Feature) -> &mut f64 {
        &mut self.0[feature as usize]
    }
}
