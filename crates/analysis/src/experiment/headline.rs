//! A verdict in one plain sentence, with its metric, its direction and its size.

use super::estimate::share;
use super::page::{margin, metric_name};
use super::sample::Sample;
use super::{Comparison, Decision, Question, Ruling};
use crate::present::{figure, percent};

/// The objection when the metric itself cannot be had.
pub(super) const UNMEASURED: &str = "unmeasured";

/// `table` compares each arm with each other. `objection` is the kind of the finding that withholds
/// the verdict.
pub(super) fn headline(
    sample: &Sample,
    question: Question,
    table: &[Vec<Option<Comparison>>],
    decision: &Decision,
    objection: Option<&str>,
) -> String {
    let metric = metric_name(question.metric);
    let effect = |[own, other]: [usize; 2]| Some(table[own][other]?.effect?.estimate);
    let size = |arms: &[usize; 2]| effect(*arms).map_or(0.0, f64::abs);
    let rivals = (1..table.len()).map(|arm| [arm, 0]);
    let winner = (0..table.len()).find(|arm| Some(sample.name(*arm)) == decision.winner.as_deref());
    // A winning control is set against its closest rival, and any other arm against the control.
    let arms = match (winner, decision.verdict) {
        (Some(0), _) => rivals.min_by(|a, b| size(a).total_cmp(&size(b))).map(|[arm, _]| [0, arm]),
        (Some(winner), _) => Some([winner, 0]),
        (_, Ruling::Equivalent) => rivals.min_by(|a, b| size(a).total_cmp(&size(b))),
        _ => rivals.max_by(|a, b| size(a).total_cmp(&size(b))),
    };
    let Some(arms) = arms else {
        return format!("There is no verdict on {metric}, as only one arm gets traffic.");
    };
    let [own, other] = arms.map(|arm| sample.name(arm));
    let gap = effect(arms).map(|effect| {
        let unit = if question.metric.is_share() { " points" } else { "%" };
        let direction = if effect < 0.0 { "lower" } else { "higher" };
        format!("{}{unit} {direction}", figure(Some(effect.abs() * 100.0)))
    });
    let failures = sample
        .averages(arms, |point| Some(share(point.has_failed()?)[0]))
        .filter(|_| table[arms[0]][arms[1]].is_some_and(|it| it.by_failures));
    match (decision.verdict, failures.map(|it| it.map(percent)), gap) {
        (Ruling::Winner, Some([fewer, more]), _) => format!(
            "{own} wins on {metric}, as {fewer} of its requests failed against {more} with {other}."
        ),
        (Ruling::Winner, None, Some(gap)) => {
            format!("{own} wins on {metric}, which is {gap} than with {other}.")
        }
        (Ruling::Winner, None, None) => format!("{own} wins on {metric}, as {other} fails more."),
        (Ruling::Equivalent, _, Some(gap)) => format!(
            "{own} and {other} are equivalent on {metric}, which is {gap} with {own} and so within \
             the margin of {}.",
            margin(question)
        ),
        (Ruling::Undecided, ..) if objection == Some(UNMEASURED) => {
            format!("There is no verdict on {metric}, as these requests cannot show it.")
        }
        (verdict, _, gap) => {
            let doubt = match objection {
                _ if verdict == Ruling::Invalid => "the split is not the one that was asked for",
                Some("worse_answers" | "unlike_scores") => "one arm answers worse",
                Some("doubtful_answers") => "one arm may answer worse",
                Some("unlike_template") => "the arms give the model different prompts",
                Some("unlike_output" | "unlike_finish") => "the replies differ in length",
                Some("unconfirmed_lead") => "that may have another cause",
                Some(_) => "the comparison is unfair",
                None => "the evidence is not enough",
            };
            let seen = gap.map(|gap| format!("it is {gap} with {own} than with {other}, but "));
            format!("There is no verdict on {metric}: {}{doubt}.", seen.unwrap_or_default())
        }
    }
}
