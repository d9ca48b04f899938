//! Default sampling: penalties, which act even at temperature 0, and how freely a server samples
//! when a request sets no temperature.

use super::text::parts;
use super::{Judge, Share};
use crate::answers::Answers;
use crate::cause::Cause;
use crate::reply::Reply;

/// In nats. A token that trails the best by less was tied with it.
const TIE: f64 = 0.01;
/// A server has a penalty that its peer lacks if it passes over the best token at least this
/// often, and this many times as often as the peer.
const LEAST_PASSED_OVER: usize = 3;
const TIMES_AS_OFTEN: usize = 4;
/// In standard errors. Like servers pass it in well under one run of 1,000.
const CLEAR: f64 = 4.0;

impl Judge<'_> {
    pub(super) fn sampling(&mut self) {
        let have_logprobs = self.reference.has_logprobs() && self.other.has_logprobs();
        for (odd, peer) in self.both_ways() {
            let (own, peers) = (passed_over(odd.greedy()), passed_over(peer.greedy()));
            if have_logprobs && own.count >= LEAST_PASSED_OVER.max(peers.count * TIMES_AS_OFTEN) {
                let evidence = format!(
                    "At temperature 0, {} passes over its likeliest token {own} times and {} \
                     {peers}, as a repeat penalty does.",
                    odd.name, peer.name
                );
                self.differ(Cause::Sampling, odd, evidence);
            }
        }
        let (reference, other) = (self.reference, self.other);
        if let Some(stated) = self.stated_sampling() {
            self.differ(Cause::Sampling, other, stated);
        }
        let strays =
            |it: &Answers| if have_logprobs { passed_over(&it.sampled) } else { departures(it) };
        let (usual, own) = (strays(reference), strays(other));
        if reference.sampled.is_empty() || other.sampled.is_empty() {
            self.note("Default sampling was not measured: a server refused the requests.");
        } else if self.has_same_model() && standard_errors(usual, own) > CLEAR {
            let evidence = format!(
                "With no temperature set, {} strays from its likeliest choice {own} times, and \
                 {} {usual}.",
                other.name, reference.name
            );
            self.differ(Cause::Sampling, other, evidence);
        }
    }
}

/// The tokens that were not the likeliest. Passing over the end of the reply is stop behaviour.
fn passed_over<'a>(replies: impl IntoIterator<Item = &'a Reply>) -> Share {
    let steps = replies.into_iter().flat_map(|reply| &reply.steps);
    let steps = steps.filter(|step| !step.best().may_end_reply());
    Share::of(steps.map(|step| step.best().logprob - step.chosen.logprob > TIE))
}

/// Of the words that a sampled reply wrote while it followed the greedy one, those that left it.
fn departures(answers: &Answers) -> Share {
    Share::of(answers.short.iter().zip(&answers.sampled).flat_map(|(greedy, sampled)| {
        let texts = [greedy.text(), sampled.text()];
        let words = texts[0].split_whitespace().zip(texts[1].split_whitespace());
        let followed = words.take_while(|(a, b)| a == b).count();
        std::iter::repeat_n(false, followed).chain(parts(greedy, sampled).then_some(true))
    }))
}

/// How far apart two proportions are.
fn standard_errors(a: Share, b: Share) -> f64 {
    let pooled = Share { count: a.count + b.count, of: a.of + b.of }.ratio();
    let variance = pooled * (1.0 - pooled) * (1.0 / a.of as f64 + 1.0 / b.of as f64);
    if variance > 0.0 { (a.ratio() - b.ratio()).abs() / variance.sqrt() } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_samplers_are_hardly_ever_told_apart_and_a_greedy_one_is() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut run = |chance: f64| {
            let mut marks = Vec::new();
            for _ in 0..24 {
                let left_at = (0..6).position(|_| rng.f64() < chance);
                marks.extend(vec![false; left_at.unwrap_or(6)]);
                marks.extend(left_at.map(|_| true));
            }
            Share::of(marks)
        };
        let mut told = |a, b| (0..2000).filter(|_| standard_errors(run(a), run(b)) > CLEAR).count();
        assert!([0.0, 0.05, 0.3, 0.9].iter().all(|chance| told(*chance, *chance) <= 1));
        assert!(told(0.3, 0.0) > 1980);
    }
}
