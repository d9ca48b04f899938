//! How far apart two servers' log-probabilities are.
//!
//! At one token, the gap is the mean absolute difference over the tokens that both servers rank.
//! Over many it is the median, up to where each pair of replies parts: after that the servers
//! continue different texts.

use serde::Serialize;

use crate::answers::Answers;
use crate::reply::{Reply, Step};
use crate::session::Outcome;

/// A median of fewer tokens would often pass the tolerance by chance.
const LEAST_TOKENS: usize = 5;
/// Nor is a correlation of fewer differences told from chance.
const LEAST_DIFFERENCES: usize = 20;

pub(crate) type Pair<'a> = (&'a Reply, &'a Reply);

/// In nats. `None` where too few tokens could be compared.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Gaps {
    /// The largest of `short`, `long` and `own`. The tolerance applies to it.
    pub overall: Option<f64>,
    /// After one word with no template.
    pub one_word: Option<f64>,
    pub short: Option<f64>,
    /// Of the short prompts' replies.
    pub first_token: Option<f64>,
    pub later_tokens: Option<f64>,
    pub long: Option<f64>,
    /// On the user's prompts.
    pub own: Option<f64>,
    /// How far the differences recur when the prompt is reworded: near 1 for a setting that changes
    /// the model, and near 0 for rounding, which falls anew at each position.
    pub correlation: Option<f64>,
    /// How many tokens of replies were compared.
    pub tokens: usize,
}

impl Gaps {
    /// Prompts with unlike counts are left out, unless all of the short ones are such.
    pub fn between(reference: &Answers, other: &Answers) -> Self {
        let short: Vec<_> = reference.short.iter().zip(&other.short).collect();
        let takes_all = !short.iter().any(|(a, b)| a.has_prompt_of(b));
        let of = |pairs: &[Pair]| -> Vec<Vec<f64>> {
            let pairs = pairs.iter().filter(|(a, b)| takes_all || a.has_prompt_of(b));
            pairs.map(|(a, b)| aligned([a, b]).map(|[a, b]| gap(a, b)).collect()).collect()
        };
        let words = reference.words.iter().zip(&other.words).filter(|(a, b)| a.has_prompt_of(b));
        let long = of(&answered(&reference.long, &other.long)).concat();
        let own = of(&answered(&reference.own, &other.own)).concat();
        let by_reply = of(&short);
        let tokens = by_reply.concat().len() + long.len() + own.len();
        let medians = [by_reply.concat(), long, own].map(median);
        Self {
            overall: medians.into_iter().flatten().reduce(f64::max),
            one_word: median(of(&words.collect::<Vec<_>>()).concat()),
            short: medians[0],
            first_token: median(by_reply.iter().filter_map(|gaps| gaps.first().copied()).collect()),
            later_tokens: median(
                by_reply.iter().flat_map(|it| it.iter().skip(1)).copied().collect(),
            ),
            long: medians[1],
            own: medians[2],
            correlation: correlation(&short),
            tokens,
        }
    }
}

/// The prompts that both servers took.
pub(crate) fn answered<'a>(a: &'a [Outcome], b: &'a [Outcome]) -> Vec<Pair<'a>> {
    a.iter().zip(b).filter_map(|(a, b)| a.as_ref().ok().zip(b.as_ref().ok())).collect()
}

/// The steps that all of `replies` took after the same text, including the one where they part.
fn aligned<const N: usize>(replies: [&Reply; N]) -> impl Iterator<Item = [&Step; N]> {
    let steps = move |at: usize| replies.map(|reply| &reply.steps[at]);
    let agree = move |at| steps(at).windows(2).all(|it| it[0].chosen.text == it[1].chosen.text);
    let shortest = replies.iter().map(|reply| reply.steps.len()).min().unwrap_or(0);
    (0..shortest).take_while(move |at| *at == 0 || agree(at - 1)).map(steps)
}

/// For each token that all of `steps` rank, its log-probability in each. Tokens that show as
/// nothing, or as part of a character, cannot be told apart.
fn shared<const N: usize>(steps: [&Step; N]) -> impl Iterator<Item = [f64; N]> {
    let texts = steps[0].top.iter().map(|token| token.text.as_str());
    texts.filter(|text| !text.is_empty() && !text.contains('\u{fffd}')).filter_map(move |text| {
        let logprobs: Option<Vec<_>> = steps.iter().map(|step| step.logprob_of(text)).collect();
        logprobs?.try_into().ok()
    })
}

fn gap(a: &Step, b: &Step) -> f64 {
    let differences: Vec<_> = shared([a, b]).map(|[a, b]| (a - b).abs()).collect();
    if differences.is_empty() {
        // Each one's best token is below all that the other lists, so the gap is at least this.
        let at_least = |a: &Step, b: &Step| {
            (a.best().logprob - b.logprob_of(&a.best().text).unwrap_or(b.floor())).abs()
        };
        return at_least(a, b).max(at_least(b, a));
    }
    differences.iter().sum::<f64>() / differences.len() as f64
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    (values.len() >= LEAST_TOKENS).then(|| values[values.len() / 2])
}

/// `short` holds each question in one wording, and then each in the other.
fn correlation(short: &[Pair]) -> Option<f64> {
    let (first, second) = short.split_at(short.len() / 2);
    let steps = first.iter().zip(second).flat_map(|(x, y)| aligned([x.0, x.1, y.0, y.1]));
    let differences: Vec<_> = steps.flat_map(shared).map(|[a, b, c, d]| (b - a, d - c)).collect();
    let together: f64 = differences.iter().map(|(x, y)| 2.0 * x * y).sum();
    let apart: f64 = differences.iter().map(|(x, y)| x * x + y * y).sum();
    (differences.len() >= LEAST_DIFFERENCES && apart > 0.0).then(|| together / apart)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn reply(steps: &[(&str, [(&str, f64); 2])]) -> Reply {
        let tokens: Vec<_> = steps.iter().map(|(chosen, _)| chosen).collect();
        let top = steps.iter().map(|(_, [(a, p), (b, q)])| json!({*a: p, *b: q}));
        let logprobs = json!({
            "tokens": tokens,
            "token_logprobs": vec![-1.0; steps.len()],
            "top_logprobs": top.collect::<Vec<_>>(),
        });
        Reply::read(&json!({"choices": [{"text": "", "logprobs": logprobs}]})).unwrap()
    }

    #[test]
    fn replies_are_compared_up_to_and_at_the_token_where_they_part() {
        let after = ("z", [("z", -1.0), ("y", -9.0)]);
        let a =
            reply(&[("a", [("a", -1.0), ("b", -2.0)]), ("c", [("c", -1.0), ("d", -2.0)]), after]);
        let b =
            reply(&[("a", [("b", -2.5), ("a", -1.0)]), ("e", [("e", -0.5), ("f", -4.0)]), after]);
        let gaps: Vec<_> = aligned([&a, &b]).map(|[a, b]| gap(a, b)).collect();
        assert_eq!(gaps, [0.25, 3.0]);
    }

    #[test]
    fn the_gap_is_symmetric_and_nothing_only_against_itself() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = || {
            let mut texts = ["a", "b", "c", ""];
            rng.shuffle(&mut texts);
            let top = [texts[0], texts[1]].map(|text| (text, -9.0 * rng.f64()));
            reply(&[(texts[0], top)]).steps.remove(0)
        };
        for _ in 0..1000 {
            let (a, b) = (random(), random());
            assert_eq!((gap(&a, &b), gap(&a, &a)), (gap(&b, &a), 0.0));
            assert!(gap(&a, &b) > 0.0);
        }
    }
}
