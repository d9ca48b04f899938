//! What the text of replies at temperature 0 tells, where log-probabilities are missing.
//!
//! Like servers part too, but only where two tokens are nearly tied. If one server has
//! log-probabilities, they show how near each tie was.

use super::{Judge, Share};
use crate::cause::Cause;
use crate::reply::{Reply, Step};

/// Shares of the short replies that part. One file under other kernels measured 0.3, a 4-bit
/// cache 0.55 and 4-bit weights 1, so between these two nothing can be said.
const FEW_PART: f64 = 0.1;
const MOST_PART: f64 = 0.75;
/// Like servers hardly ever swap two tokens that are this many tolerances apart.
const CLEAR_LEAD: f64 = 3.0;
/// So many clear partings are no chance.
const LEAST_CLEAR: usize = 3;
/// The share of one-word prompts whose next token differs if the weights do. Other causes
/// measured none, and 4-bit weights 0.75.
const WORDS_PART: f64 = 0.3;

impl Judge<'_> {
    pub(super) fn text(&mut self) {
        let same = Share::of(self.short_pairs().map(|(a, b)| a.text() == b.text()));
        self.found.same_text = Some(same);
        if self.found.gap.short.is_some() {
            return;
        }
        let servers = [self.reference, self.other];
        let lacking = servers.iter().filter(|it| !it.has_logprobs()).map(|it| it.name.as_str());
        let lacking = lacking.collect::<Vec<_>>().join(" or ");
        let source = if lacking.is_empty() { "these short replies" } else { &lacking };
        self.note(format!(
            "There are no log-probabilities from {source}, so only text was compared. That can \
             miss a mild quantization."
        ));
        let parted = Share::of(self.short_pairs().map(|(a, b)| parts(a, b)));
        let leads = self.short_pairs().filter_map(|(a, b)| lead(a, b).or_else(|| lead(b, a)));
        let clear = leads.filter(|lead| *lead > CLEAR_LEAD * self.settings.tolerance).count();
        let has_leads = servers.iter().any(|server| server.has_logprobs());
        let words = self.reference.words.iter().zip(&self.other.words);
        let words = Share::of(words.filter(|(a, b)| a.has_prompt_of(b)).map(|(a, b)| parts(a, b)));
        let differs = if has_leads { clear >= LEAST_CLEAR } else { parted.ratio() >= MOST_PART };
        let evidence = match has_leads {
            true => format!("{parted} replies part, {clear} of them where there was no near tie."),
            false => format!("{parted} replies part."),
        };
        if words.ratio() >= WORDS_PART && (differs || !self.has_same_prompts()) {
            let evidence =
                format!("{evidence} So do {words} after a single word with no template.");
            self.differ(Cause::Weights, self.other, evidence);
        } else if !self.has_same_model() {
            // A cause has been found, so unlike replies are no news.
        } else if differs {
            self.differ(Cause::Unknown, self.other, evidence);
        } else if clear > 0 || (!has_leads && parted.ratio() > FEW_PART) {
            self.found.doubt = Some(format!("{evidence} Other kernels or a fault could do that."));
        } else if self.short_pairs().all(|(a, _)| a.text() == self.reference.short[0].text()) {
            self.found.doubt =
                Some("Every prompt gets the same reply, which shows nothing.".into());
        }
    }
}

/// One that only ends sooner has not parted.
pub(super) fn parts(a: &Reply, b: &Reply) -> bool {
    a.text().chars().zip(b.text().chars()).any(|(a, b)| a != b)
}

/// The step of `reply` at which `text` leaves it or ends, and what is left of `text` there.
pub(super) fn step_where_left<'a>(reply: &'a Reply, text: &'a str) -> Option<(&'a Step, &'a str)> {
    let mut rest = text;
    for step in &reply.steps {
        // Engines trim the space before a reply.
        let is_first = rest.len() == text.len();
        let token = if is_first { step.chosen.text.trim_start() } else { &step.chosen.text };
        match rest.strip_prefix(token) {
            Some(after) => rest = after,
            None => return Some((step, rest)),
        }
    }
    None
}

/// Where the two part, by how many nats at least `ranked` preferred its token to that of `other`.
fn lead(ranked: &Reply, other: &Reply) -> Option<f64> {
    let text = other.text();
    let (step, rest) = step_where_left(ranked, &text).filter(|_| parts(ranked, other))?;
    let mut others = step.top.iter().filter(|token| !token.text.is_empty());
    let taken = others.find(|token| rest.starts_with(&token.text));
    Some((step.chosen.logprob - taken.map_or(step.floor(), |token| token.logprob)).abs())
}
