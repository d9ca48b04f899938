//! Why two targets' figures should not be compared.

use tailwise_analysis::{Finding, Row};

use crate::measured::{Measured, Point};

/// Mean lengths that differ by more than this are different work.
const UNLIKE_LENGTHS: f64 = 1.1;

type Count = fn(&Row) -> u64;

pub(crate) struct Differences {
    names: String,
    /// Differences that make the targets incomparable, so that no winner is named.
    certain: Vec<String>,
    /// Differences that only earn a warning: unknown facts, names that may mean the same thing, or
    /// the very thing under test.
    doubts: Vec<String>,
}

impl Differences {
    pub fn between(a: &Measured, b: &Measured) -> Self {
        let (of_a, of_b) = (&a.contract, &b.contract);
        let (mut certain, mut doubts) = (Vec::new(), Vec::new());
        match [&of_a.quantization, &of_b.quantization].map(Option::as_deref) {
            [Some(a), Some(b)] if a.eq_ignore_ascii_case(b) => {}
            [Some(a), Some(b)] => certain.push(format!("quantization is {a} and {b}")),
            either => {
                let [a, b] = either.map(|known| known.unwrap_or("unknown"));
                doubts.push(format!("quantization is {a} and {b}"));
            }
        }
        let [model_a, model_b] = [of_a, of_b].map(|side| side.model.trim_end_matches(":latest"));
        if !model_a.eq_ignore_ascii_case(model_b) {
            doubts.push(format!("model is {model_a} and {model_b}"));
        }
        let revisions = of_a.revision.as_ref().zip(of_b.revision.as_ref());
        let revisions = revisions.map(|both| ("revision", both));
        let settings = ["workload", "SLO"].into_iter().zip(a.setting.iter().zip(&b.setting));
        for (name, (a, b)) in revisions.into_iter().chain(settings).filter(|(_, (a, b))| a != b) {
            certain.push(format!("{name} is {a} and {b}"));
        }
        certain.extend(unlike_work(a, b));
        Self { names: format!("{} and {}", of_a.name, of_b.name), certain, doubts }
    }

    pub fn allow_comparison(&self) -> bool {
        self.certain.is_empty()
    }

    pub fn finding(&self) -> Option<Finding> {
        let (names, all) = (&self.names, [&self.certain[..], &self.doubts].concat());
        let (kind, text) = if self.allow_comparison() {
            ("comparability_unknown", format!("{names} may not be comparable."))
        } else {
            ("not_comparable", format!("{names} are not comparable, so none is ahead."))
        };
        let evidence = format!("Their {}.", all.join("; their "));
        (!all.is_empty()).then_some(Finding { kind, text, evidence })
    }
}

/// What the runs themselves show, at the loads that both have if there are any.
fn unlike_work(a: &Measured, b: &Measured) -> Vec<String> {
    let (mut of_a, mut of_b): (Vec<_>, Vec<_>) = a.points_shared_with(b).unzip();
    let mut differences = Vec::new();
    // A shorter run spends more of its time filling up and draining.
    let sizes = of_a.iter().zip(&of_b).map(|(a, b)| [a, b].map(|side| side.repeats[0].requests));
    if let Some([a, b]) = sizes.filter(|_| a.requests != b.requests).find(|[a, b]| a != b) {
        differences.push(format!("runs have {a} and {b} requests"));
    }
    if of_a.is_empty() {
        (of_a, of_b) = (a.points.iter().collect(), b.points.iter().collect());
    }
    let sides: [(_, Count); 2] =
        [("prompts", |row| row.prompt_tokens), ("outputs", |row| row.output_tokens)];
    for (name, pick) in sides {
        let (a, b) = (mean(&of_a, pick), mean(&of_b, pick));
        if a.max(b) > UNLIKE_LENGTHS * a.min(b) {
            differences.push(format!("{name} have {a:.0} and {b:.0} tokens on average"));
        }
    }
    differences
}

fn mean(points: &[&Point], pick: Count) -> f64 {
    let sum = |pick: Count| points.iter().map(|point| pick(&point.figures)).sum::<u64>();
    sum(pick) as f64 / sum(|row| row.ok).max(1) as f64
}
