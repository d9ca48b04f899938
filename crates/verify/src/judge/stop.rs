//! Where replies end: at the model's end token, a stop string or an output limit.

use super::Judge;
use super::text::step_where_left;
use crate::answers::{Answers, ENDING_TOKENS, SHORT_TOKENS};
use crate::cause::Cause;
use crate::prompts::STOP;
use crate::reply::Reply;

/// In nats. If ending the reply was this near to going on, like servers may differ in it.
const NEAR_TIE: f64 = 1.0;
/// The early ends that it takes where a near tie or a penalty could explain one.
const LEAST_IN_DOUBT: usize = 2;

impl Judge<'_> {
    pub(super) fn stop(&mut self) {
        for (odd, peer) in self.both_ways() {
            let (name, peer_name) = (&odd.name, &peer.name);
            if let (Some(fault), None) = (limit_fault(odd), limit_fault(peer)) {
                self.differ(Cause::Stop, odd, format!("{name} {fault}."));
            }
            if !obeys_stop(odd) && obeys_stop(peer) {
                self.differ(Cause::Stop, odd, format!("{name} does not obey a request's stop."));
            }
            let pairs = odd.greedy().zip(peer.greedy());
            let early = pairs.filter(|(own, peers)| ends_early(own, peers)).count();
            let is_sure = peer.has_logprobs() && !self.has(Cause::Sampling);
            if self.has_same_model() && early >= if is_sure { 1 } else { LEAST_IN_DOUBT } {
                let (culprit, evidence) = if runs_on(peer) {
                    (peer, format!("{peer_name} goes on after the end of {early} replies."))
                } else {
                    let sign = "as with a stop string";
                    (
                        odd,
                        format!(
                            "{name} ends {early} replies that {peer_name} goes on with, {sign}."
                        ),
                    )
                };
                self.differ(Cause::Stop, culprit, evidence);
            }
        }
        // Ollama's stop strings come with its template.
        if let Some(stated) = self.stated_stops().filter(|_| self.has_same_prompts()) {
            self.differ(Cause::Stop, self.other, stated);
        }
    }
}

fn ends_early(short: &Reply, long: &Reply) -> bool {
    let (text, longer) = (short.text(), long.text());
    let was_near_tie = step_where_left(long, &text).is_some_and(|(step, _)| {
        let mut ends =
            step.top.iter().filter(|it| it.may_end_reply() && it.text != step.chosen.text);
        ends.any(|end| (end.logprob - step.chosen.logprob).abs() < NEAR_TIE)
    });
    !short.is_cut_off && longer.len() > text.len() && longer.starts_with(&text) && !was_near_tie
}

/// Whether the server never ends a reply of its own accord.
fn runs_on(answers: &Answers) -> bool {
    answers.greedy().all(|reply| reply.is_cut_off)
}

/// Engines differ in whether a stop string applies to reasoning, so only the content counts.
fn obeys_stop(answers: &Answers) -> bool {
    answers.stopped.as_ref().is_ok_and(|reply| !reply.content.contains(STOP))
}

fn limit_fault(answers: &Answers) -> Option<String> {
    let short = answers.short.iter().map(|reply| (reply, SHORT_TOKENS));
    let mut replies = short.chain(answers.endings.iter().map(|reply| (reply, ENDING_TOKENS)));
    replies.find_map(|(reply, limit)| {
        // Engines' counts differ by a token or two, for the end token or part of a character.
        let count = reply.output_tokens.filter(|count| count.abs_diff(limit.into()) > 2)?;
        (reply.is_cut_off || count > limit.into())
            .then(|| format!("writes {count} tokens where the request's limit is {limit}"))
    })
}
