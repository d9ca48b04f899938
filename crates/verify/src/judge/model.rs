//! Tells what is behind a gap in log-probabilities.
//!
//! | Cause | After one word | When the prompt is reworded |
//! |---|---|---|
//! | Weights | The gap is there already | |
//! | Positions | Next to none | The same differences recur |
//! | KV cache | Next to none | They fall anew, as rounding does |

use tailwise_analysis::present::figure;

use super::Judge;
use crate::cause::Cause;
use crate::gap::Gaps;

/// The share of the whole gap that one word shows if the weights differ. 4-bit weights measured
/// over 1, and a 4-bit cache 0.15.
const WEIGHTS_SHARE: f64 = 0.4;
/// The correlation above which differences recur. RoPE settings measured 0.87 or more, and
/// rounding under 0.1.
const RECURRING: f64 = 0.5;
/// Rounding gives about one gap for all kinds of token. This many times more is a pattern.
const PATTERN: f64 = 1.5;

impl Judge<'_> {
    pub(super) fn model(&mut self) {
        let (gap, tolerance) = (self.found.gap.clone(), self.settings.tolerance);
        let stated = self.stated_weights();
        // With another template, only the prompts that have none say anything of the model.
        let judged = if self.has_same_prompts() { gap.overall } else { gap.one_word };
        match judged {
            Some(judged) if judged > tolerance => {
                let (cause, sign) = self.explain(&gap, judged, stated.is_some());
                let evidence = format!("The gap is {judged:.2}, over the tolerance. {sign}");
                self.differ(cause, self.other, evidence);
            }
            Some(_) if !self.has_same_prompts() => {
                self.note("The weights agree. The KV cache and positions were not compared.");
            }
            None if !self.has_same_prompts() && gap.overall.is_some() => {
                self.note("The weights were not compared, as the prompts differ.");
            }
            _ => {}
        }
        for (cause, stated) in [(Cause::Weights, stated), (Cause::KvCache, self.stated_kv_cache())]
        {
            let Some(stated) = stated else { continue };
            // With no gap to show that it is harmless, a stated difference stands.
            if self.has(cause) || judged.is_none() {
                self.differ(cause, self.other, stated);
            } else {
                self.note(stated);
            }
        }
    }

    fn explain(&self, gap: &Gaps, judged: f64, states_other_weights: bool) -> (Cause, String) {
        let tolerance = self.settings.tolerance;
        let is_rounding = gap.correlation.is_some_and(|correlation| correlation < RECURRING);
        let only = |high: Option<f64>, low: Option<f64>| {
            high.zip(low).is_some_and(|(high, low)| low <= tolerance && high > low * PATTERN)
        };
        // Weights that are within the tolerance, such as 8 bits against 16, do not explain rounding.
        let least = if is_rounding { tolerance } else { tolerance.min(judged * WEIGHTS_SHARE) };
        let at_one_word = match gap.one_word {
            Some(one_word) if one_word > least => {
                if !(is_rounding && self.has_same_prompts() && self.states_same_weights()) {
                    let sign = format!(
                        "It is {one_word:.2} after a single word, where no template, position or \
                         cached key counts."
                    );
                    return (Cause::Weights, sign);
                }
                "The servers state weights of one size.".into()
            }
            Some(one_word) => {
                format!("After a single word it is {one_word:.2}, so the weights agree.")
            }
            None if states_other_weights || !(is_rounding || self.states_same_weights()) => {
                let sign = "With no text completions to compare, it could also be RoPE settings.";
                return (Cause::Weights, sign.into());
            }
            None => "There were no text completions, which would rule out the weights.".into(),
        };
        let correlation = figure(gap.correlation);
        let (cause, sign) = if is_rounding && self.stated_kv_cache().is_some() {
            (Cause::KvCache, "It looks like rounding.".into())
        } else if only(gap.long, gap.short) {
            (Cause::Position, "Only long prompts show it.".into())
        } else if is_rounding {
            let sign = "It falls anew when a prompt is reworded, as rounding does";
            (Cause::KvCache, format!("{sign} (correlation {correlation})."))
        } else if only(gap.later_tokens, gap.first_token) {
            (Cause::Sampling, "It begins after the first token, as a repeat penalty does.".into())
        } else if self.states_other_template() {
            (Cause::Template, "The servers state different templates.".into())
        } else {
            let sign = "It recurs when a prompt is reworded, which rounding does not";
            (Cause::Position, format!("{sign} (correlation {correlation})."))
        };
        (cause, format!("{at_one_word} {sign}"))
    }
}
