//! The things in a prompt that cost tokens, and what each is thought to cost at first.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy)]
pub(crate) enum Feature {
    /// Tokens counted by a tokenizer. Without one, the seven classes below stand in.
    Tokens,
    Lowercase,
    Uppercase,
    Spaces,
    Digits,
    Symbols,
    /// Characters of two bytes: accented Latin, Greek, Cyrillic, Arabic.
    Narrow,
    /// Characters of three or four bytes: CJK, Indic scripts, emoji.
    Wide,
    /// Apart from the rest, because a template may rewrite the definitions or drop them.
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

/// Tokens for one of each feature, and the standard deviation of that across models.
pub(crate) const PRIOR: [(f64, f64); FEATURES] = [
    (1.0, 0.02),
    (0.12, 0.03),
    (0.4, 0.2),
    (0.45, 0.12),
    (0.7, 0.3),
    (0.7, 0.25),
    (0.6, 0.4),
    (1.2, 0.8),
    (1.1, 0.5),
    (40.0, 60.0),
    (12.0, 12.0),
    (0.3, 0.5),
    (700.0, 600.0),
    (5.0, 2.0),
    (3.0, 12.0),
    (0.0, 15.0),
    (1.0, 8.0),
];

/// How much of each feature a prompt has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shape(pub [f64; FEATURES]);

impl Shape {
    /// The count before anything is learnt.
    pub fn rough_tokens(&self) -> f64 {
        self.0.iter().zip(PRIOR).map(|(amount, (tokens, _))| amount * tokens).sum()
    }

    pub fn is_estimate(&self) -> bool {
        self.0[Feature::Lowercase as usize..=Feature::Wide as usize].iter().any(|n| *n > 0.0)
    }

    pub fn add_characters(&mut self, text: &str) {
        // Byte-wide sums over short runs compile to vector instructions.
        for run in text.as_bytes().chunks(240) {
            let [mut lower, mut upper, mut spaces, mut digits, mut ascii] = [0u8; 5];
            for byte in run {
                lower = lower.wrapping_add(u8::from(byte.wrapping_sub(b'a') < 26));
                upper = upper.wrapping_add(u8::from(byte.wrapping_sub(b'A') < 26));
                spaces = spaces.wrapping_add(u8::from(*byte == b' '));
                digits = digits.wrapping_add(u8::from(byte.wrapping_sub(b'0') < 10));
                ascii = ascii.wrapping_add(u8::from(byte.is_ascii()));
            }
            self[Feature::Lowercase] += f64::from(lower);
            self[Feature::Uppercase] += f64::from(upper);
            self[Feature::Spaces] += f64::from(spaces);
            self[Feature::Digits] += f64::from(digits);
            self[Feature::Symbols] += f64::from(ascii - lower - upper - spaces - digits);
            if usize::from(ascii) < run.len() {
                let leads = |range: std::ops::RangeInclusive<u8>| {
                    run.iter().filter(|byte| range.contains(byte)).count() as f64
                };
                self[Feature::Narrow] += leads(0xc0..=0xdf);
                self[Feature::Wide] += leads(0xe0..=0xff);
            }
        }
        // A run of spaces, such as code's indentation, costs about what one does.
        self[Feature::Spaces] -= doubled_spaces(text.as_bytes()) as f64;
    }
}

fn doubled_spaces(bytes: &[u8]) -> usize {
    let following = bytes.get(1..).unwrap_or_default();
    let count = |(run, next): (&[u8], &[u8])| {
        let pairs = run.iter().zip(next).map(|(a, b)| u8::from((*a == b' ') & (*b == b' ')));
        usize::from(pairs.fold(0, u8::wrapping_add))
    };
    bytes.chunks(240).zip(following.chunks(240)).map(count).sum()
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
