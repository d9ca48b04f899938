//! A template shows in how many tokens a server makes of a prompt.

use super::{Judge, Share};
use crate::cause::Cause;
use crate::gap::{Pair, answered};
use crate::prompts;

impl Judge<'_> {
    pub(super) fn template(&mut self) {
        let (reference, other) = (self.reference, self.other);
        let short = counts(self.short_pairs());
        if short.is_empty() {
            return self.note("Prompt counts were not compared: a server reports none.");
        }
        let shapes = counts(answered(&reference.shapes, &other.shapes));
        let same = Share::of(short.iter().chain(&shapes).map(|(a, b)| a == b));
        self.found.same_prompt_count = Some(same);
        let against =
            |(a, b)| format!("{b} tokens on {} and {a} on {}", other.name, reference.name);
        if let Some(unlike) = short.iter().find(|(a, b)| a != b) {
            let is_off_by_one = short.iter().chain(&shapes).all(|(a, b)| a.abs_diff(*b) == 1);
            let hint = " Every count is off by one, as with a missing or doubled BOS token.";
            let hint = if is_off_by_one { hint } else { "" };
            let evidence = format!("The same prompt has {}.{hint}", against(*unlike));
            return self.differ(Cause::Template, other, evidence);
        }
        let words = counts(reference.words.iter().zip(&other.words));
        if !words.is_empty() && words.iter().all(|(a, b)| a.abs_diff(*b) == 1) {
            let evidence = format!(
                "A text completion of one word has {}, so only one adds a BOS token.",
                against(words[0])
            );
            self.differ(Cause::Template, other, evidence);
        }
        // A default system message is in both shapes, so the first that differs says it all.
        let mut outcomes =
            prompts::shapes().into_iter().zip(reference.shapes.iter().zip(&other.shapes));
        let unlike = outcomes.find_map(|((shape, _), pair)| match pair {
            (Ok(a), Ok(b)) if !a.has_prompt_of(b) => {
                let counts = a.prompt_tokens.zip(b.prompt_tokens)?;
                Some(format!("A prompt {shape} has {}.", against(counts)))
            }
            (a, b) if a.is_ok() != b.is_ok() => Some(format!("Only one takes a prompt {shape}.")),
            _ => None,
        });
        let own = || {
            let counts = counts(answered(&reference.own, &other.own));
            let unlike = Share::of(counts.iter().map(|(a, b)| a != b));
            let first = counts.into_iter().find(|(a, b)| a != b)?;
            Some(format!("{unlike} of your prompts count differently; one has {}.", against(first)))
        };
        let is_truncated = self.truncates_own_prompts();
        if let Some(evidence) = unlike.or_else(|| own().filter(|_| !is_truncated)) {
            self.differ(Cause::Template, other, evidence);
        }
    }
}

fn counts<'a>(pairs: impl IntoIterator<Item = Pair<'a>>) -> Vec<(u64, u64)> {
    pairs.into_iter().filter_map(|(a, b)| a.prompt_tokens.zip(b.prompt_tokens)).collect()
}
