//! Sentences that look like English to a tokenizer, and mean nothing.

use fastrand::Rng;

/// A sentence takes one choice from each line.
const GRAMMAR: [&str; 7] = [
    "The|Each|Our|That|Another|Every|This|Your",
    "new|old|careful|second|busy|remote|small|monthly|shared|late|local|final",
    "customer|report|order|team|invoice|server|manager|contract|shipment|policy|library|account",
    "needs|changes|explains|follows|replaces|delays|includes|checks|supports|describes|limits",
    "the|a|one|their|some|no",
    "schedule|payment|summary|request|budget|release|address|discount|review|message|record|plan",
    "today.|again.|first.|twice.|overnight.|instead.|carefully.|anyway.|soon.|early.",
];

pub(crate) fn sentences(rng: &mut Rng, count: usize) -> String {
    let choices = GRAMMAR.map(|line| line.split('|').collect::<Vec<_>>());
    let slots = choices.iter().cycle().take(count * GRAMMAR.len());
    slots.map(|words| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(" ")
}
