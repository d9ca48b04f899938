//! Counts the kinds of character in a text, which stand in for tokens without a tokenizer.

use crate::shape::{Feature, Shape};

/// Byte-wide sums over runs too short to overflow them compile to vector instructions.
const RUN_BYTES: usize = 240;
/// A long text is sampled: at least `LEAST_RUNS` runs, and at least one in every `SPARSEST`.
const LEAST_RUNS: usize = 32;
const SPARSEST: usize = 4;

pub(crate) fn add_characters(text: &str, shape: &mut Shape) {
    let bytes = text.as_bytes();
    let following = bytes.get(1..).unwrap_or_default();
    let runs = bytes.chunks(RUN_BYTES).zip(following.chunks(RUN_BYTES));
    let all = runs.len();
    let sample = runs.step_by((all / LEAST_RUNS).clamp(1, SPARSEST));
    let sampled: usize = sample.clone().map(|(_, next)| next.len()).sum();
    for (run, next) in sample {
        add_ascii(run, next, following.len() as f64 / sampled as f64, shape);
    }
    if let Some(last) = bytes.last() {
        add_ascii(&[*last], b"\n", 1.0, shape);
    }
    if !text.is_ascii() {
        text.chars()
            .filter(|character| !character.is_ascii())
            .for_each(|character| shape[script(character)] += 1.0);
    }
}

/// Words that follow a space. Tokenizers split there first, so each is at least one token.
pub(crate) fn count_words(text: &str) -> usize {
    let bytes = text.as_bytes();
    let runs = bytes.chunks(RUN_BYTES).zip(bytes.get(1..).unwrap_or_default().chunks(RUN_BYTES));
    let starts_word = |(byte, next): (&u8, &u8)| u8::from((*byte == b' ') & (*next > b' '));
    let in_run = |(run, following): (&[u8], &[u8])| {
        usize::from(run.iter().zip(following).map(starts_word).fold(0, u8::wrapping_add))
    };
    runs.map(in_run).sum()
}

/// `following` holds the byte after each of `run`.
fn add_ascii(run: &[u8], following: &[u8], weight: f64, shape: &mut Shape) {
    let is_lower = |byte: u8| byte.wrapping_sub(b'a') < 26;
    let is_upper = |byte: u8| byte.wrapping_sub(b'A') < 26;
    let is_digit = |byte: u8| byte.wrapping_sub(b'0') < 10;
    let [mut lower, mut upper, mut digits, mut spaces] = [0u8; 4];
    let [mut ascii, mut rare, mut joints, mut indents] = [0u8; 4];
    let tally = |sum: &mut u8, counts: bool| *sum = sum.wrapping_add(u8::from(counts));
    for (&byte, &next) in run.iter().zip(following) {
        tally(&mut lower, is_lower(byte));
        tally(&mut upper, is_upper(byte));
        tally(&mut digits, is_digit(byte));
        tally(&mut spaces, byte == b' ');
        tally(&mut ascii, byte.is_ascii());
        tally(&mut indents, (byte == b' ') & (next == b' '));
        tally(&mut rare, b"jkqxz".iter().fold(false, |found, rare| found | (byte == *rare)));
        tally(
            &mut joints,
            (is_lower(byte) & is_upper(next))
                | (is_lower(byte | 0x20) & is_digit(next))
                | (is_digit(byte) & is_lower(next | 0x20)),
        );
    }
    for (feature, count) in [
        (Feature::Lowercase, lower),
        (Feature::Uppercase, upper),
        (Feature::RareLetters, rare),
        (Feature::WordSplits, joints),
        (Feature::Spaces, spaces - indents),
        (Feature::Indentation, indents),
        (Feature::Digits, digits),
        (Feature::Symbols, ascii - lower - upper - spaces - digits),
    ] {
        shape[feature] += f64::from(count) * weight;
    }
}

/// A vocabulary covers each script differently, so what one costs says little about another.
fn script(character: char) -> Feature {
    match character {
        ..'\u{370}' | '\u{1e00}'..'\u{1f00}' => Feature::AccentedLatin,
        '\u{370}'..'\u{400}' | '\u{1f00}'..'\u{2000}' => Feature::Greek,
        '\u{400}'..'\u{530}' => Feature::Cyrillic,
        '\u{600}'..'\u{700}' => Feature::Arabic,
        '\u{530}'..'\u{600}' | '\u{700}'..'\u{800}' => Feature::OtherTwoBytes,
        '\u{900}'..'\u{980}' => Feature::Devanagari,
        '\u{2000}'..'\u{3000}' => Feature::Typography,
        '\u{3000}'..'\u{3100}' | '\u{ff00}'..'\u{fff0}' => Feature::KanaAndWidePunctuation,
        '\u{4e00}'..'\u{a000}' => Feature::Han,
        '\u{ac00}'..'\u{d7b0}' => Feature::Hangul,
        '\u{10000}'.. => Feature::FourBytes,
        _ => Feature::OtherThreeBytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_the_same_wherever_the_runs_are_cut() {
        for padding in 0..2 * RUN_BYTES {
            let mut shape = Shape::default();
            add_characters(&format!("{}  aB1c jkqxyz é語🦀 d", "!".repeat(padding)), &mut shape);
            for (feature, count) in [
                (Feature::Symbols, padding),
                (Feature::Lowercase, 9),
                (Feature::Uppercase, 1),
                (Feature::Digits, 1),
                (Feature::WordSplits, 3),
                (Feature::RareLetters, 5),
                (Feature::Spaces, 4),
                (Feature::Indentation, 1),
                (Feature::AccentedLatin, 1),
                (Feature::Han, 1),
                (Feature::FourBytes, 1),
            ] {
                assert_eq!(shape[feature], count as f64, "{} after {padding}", feature as usize);
            }
        }
    }
}
