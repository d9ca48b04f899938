//! The user's prompts that have an expected answer.

use super::Judge;
use crate::Settings;
use crate::answers::Answers;
use crate::cause::Cause;

/// In standard errors, by McNemar's test. Five answers lost and none gained pass it.
const CLEAR: f64 = 2.2;

impl Judge<'_> {
    pub(super) fn expected(&mut self) {
        for (odd, peer) in self.both_ways() {
            let pairs = || marks(odd, self.settings).zip(marks(peer, self.settings));
            let lost = pairs().filter(|(own, peers)| *peers && !own).count();
            let gained = pairs().filter(|(own, peers)| *own && !peers).count();
            let evidence = format!(
                "{} misses {lost} that {} gets right, and gets {gained} that it misses.",
                odd.name, peer.name
            );
            if lost as f64 - gained as f64 > CLEAR * ((lost + gained) as f64).sqrt() {
                self.differ(Cause::ExpectedAnswers, odd, evidence);
            } else if lost > gained {
                self.note(format!("Expected answers: {evidence} That may be chance."));
            }
        }
    }
}

/// For each prompt with an expected answer, whether the reply holds it.
pub(super) fn marks(answers: &Answers, settings: &Settings) -> impl Iterator<Item = bool> {
    settings.own_prompts.iter().zip(&answers.own).filter_map(|(prompt, outcome)| {
        let expected = prompt.expected.as_ref()?;
        Some(outcome.as_ref().is_ok_and(|reply| holds(&reply.content, expected)))
    })
}

/// In any case, and not as part of a longer word or number.
fn holds(reply: &str, expected: &str) -> bool {
    let (reply, expected) = (reply.to_lowercase(), expected.to_lowercase());
    let joins = |a: Option<char>, b: Option<char>| {
        [a, b].iter().all(|letter| letter.is_some_and(|letter| letter.is_ascii_alphanumeric()))
    };
    reply.match_indices(&expected).any(|(at, _)| {
        let (before, after) = (&reply[..at], &reply[at + expected.len()..]);
        !joins(before.chars().next_back(), expected.chars().next())
            && !joins(expected.chars().next_back(), after.chars().next())
    })
}

#[cfg(test)]
mod tests {
    use super::holds;

    #[test]
    fn an_answer_counts_in_any_case_but_not_inside_another() {
        assert!(
            holds("It is PARIS.", "Paris") && holds("14, no: 4", "4") && holds("是北京。", "北京")
        );
        assert!(!holds("It is 14 or 42.", "4") && !holds("I know", "no"));
    }
}
