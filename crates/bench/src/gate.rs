//! Whether a new result may replace its base.

use serde::Serialize;
use tailwise_analysis::Finding;

use crate::changes::{Change, TPOT_JITTER_MS, TTFT_JITTER_MS, Verdict};
use crate::measured::Measured;
use crate::unlike::Pair;

/// The table has the rest.
const MOST_ROWS_QUOTED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    /// Some figure is clearly worse by more than the limit.
    Regressed,
    /// The contract is broken, or the results have nothing in common.
    NotComparable,
    Undecided,
}

#[derive(Serialize)]
pub struct Gate {
    /// As a share.
    max_regression: f64,
    pub outcome: Outcome,
    #[serde(skip)]
    pub finding: Finding,
}

/// Each target of the second file with its base in the first: the one of its name, or else, if each
/// file has only one, that one.
pub(crate) fn matched(targets: &[Measured]) -> Vec<[&Measured; 2]> {
    let (base, new): (Vec<_>, Vec<_>) = targets.iter().partition(|target| target.file == 0);
    if let ([base], [new]) = (&base[..], &new[..]) {
        return vec![[base, new]];
    }
    let namesake = |new: &Measured| base.iter().copied().find(|base| base.target == new.target);
    new.into_iter().filter_map(|new| Some([namesake(new)?, new])).collect()
}

impl Gate {
    /// `changes` are those of the comparable `pairs`, which [`matched`] took from `targets`.
    pub(crate) fn judge(
        targets: &[Measured],
        pairs: &[Pair<'_>],
        changes: &[Change],
        max_regression: f64,
    ) -> Self {
        let limit = format!("{}%", (max_regression * 1e4).round() / 100.0);
        let gate = |outcome, text: String, evidence: String| {
            let kind = match outcome {
                Outcome::Passed => "gate_passed",
                Outcome::Regressed | Outcome::NotComparable => "gate_failed",
                Outcome::Undecided => "gate_undecided",
            };
            Self { max_regression, outcome, finding: Finding { kind, text, evidence } }
        };
        let undecided = |why| gate(Outcome::Undecided, "The gate cannot decide.".into(), why);
        if let Some(rows) = quote(changes, |row| row.verdict == Some(Verdict::Worse)) {
            let text = format!("The gate FAILS: the new result is over {limit} worse.");
            return gate(Outcome::Regressed, text, rows);
        }
        if let Some(broken) =
            pairs.iter().find(|pair| !pair.is_comparable()).and_then(Pair::finding)
        {
            let text = "The gate FAILS: the new result breaks the contract.".into();
            return gate(Outcome::NotComparable, text, broken.evidence);
        }
        if changes.is_empty() {
            let text = "The gate FAILS: the results have nothing in common to compare.".into();
            let needed = "They need a target of one name, and a load that both completed or a \
                          search that found a limit. `tailwise bench rerun` repeats a benchmark.";
            return gate(Outcome::NotComparable, text, needed.into());
        }
        if let Some(gap) = unmeasured(targets, pairs, changes) {
            return undecided(gap);
        }
        if changes.iter().any(|row| row.interval.is_none()) {
            return undecided(
                "One repeat says nothing of the noise; measure both with --repeats 3 or more."
                    .into(),
            );
        }
        let is_unsure = |row: &Change| match row.verdict {
            Some(Verdict::Open) => row.must_be_within,
            verdict => verdict == Some(Verdict::Suspect),
        };
        if let Some(rows) = quote(changes, is_unsure) {
            return undecided(format!(
                "These may be over {limit} worse. {rows} Measure both with more --repeats or \
                 --requests, or on a quieter machine."
            ));
        }
        let text = format!(
            "The gate passes: over its loads, the new result is no more than {limit} worse."
        );
        let rows = quote(changes, |row| row.must_be_within).unwrap_or_default();
        let evidence = format!(
            "{rows} Up to {TTFT_JITTER_MS} ms more TTFT and {TPOT_JITTER_MS} ms more TPOT are \
             always allowed. Only speed was compared, and not the answers."
        );
        gate(Outcome::Passed, text, evidence)
    }
}

/// What a pass would have to cover, and was not compared.
fn unmeasured(targets: &[Measured], pairs: &[Pair<'_>], changes: &[Change]) -> Option<String> {
    if let Some(target) = targets.iter().find(|target| target.was_interrupted) {
        return Some(format!("The benchmark of {} was interrupted.", target.contract.name));
    }
    let is_compared = |new: &&Measured| changes.iter().any(|row| row.backend == new.target);
    if let Some(new) = targets.iter().filter(|it| it.file == 1).find(|new| !is_compared(new)) {
        return Some(format!("The base has nothing to compare {} with.", new.contract.name));
    }
    // A sweep that stops at its plateau, or a search, may choose other loads each time.
    let has_fixed_loads = |new: &Measured| !new.spec.stops_at_plateau && new.searches.is_empty();
    let mut sides = pairs.iter().map(|pair| pair.sides).filter(|[_, new]| has_fixed_loads(new));
    sides.find_map(|[base, new]| {
        let lacking = base.complete_points().find(|point| new.point_like(point).is_none())?;
        Some(format!("{} was not measured at {}.", new.contract.name, lacking.load()))
    })
}

fn quote(changes: &[Change], is_chosen: impl Fn(&Change) -> bool) -> Option<String> {
    let mut chosen: Vec<_> = changes.iter().filter(|row| is_chosen(row)).collect();
    // Those of all loads together say the most.
    chosen.sort_by_key(|row| !row.must_be_within);
    let mut rows: Vec<_> = chosen.iter().take(MOST_ROWS_QUOTED).map(|row| row.describe()).collect();
    if chosen.len() > rows.len() {
        rows.push(format!("and {} more", chosen.len() - rows.len()));
    }
    (!rows.is_empty()).then(|| rows.join("; ") + ".")
}
