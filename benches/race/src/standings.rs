//! Capacities, from the runs in a results file.

use std::collections::BTreeMap;

use crate::contender::Program;
use crate::results::Outcome;

/// One case. Runs of another length or seed are another table, since they are not comparable.
pub struct Table<'a> {
    pub title: String,
    /// Highest capacity first.
    pub curves: Vec<Curve<'a>>,
}

pub struct Curve<'a> {
    pub contender: &'a str,
    /// One for each rate, lowest first.
    pub runs: Vec<&'a Outcome>,
}

/// The true capacity lies between the two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    /// The highest rate that passed along with every lower one.
    pub passed: Option<f64>,
    /// The lowest rate that did not pass.
    pub failed: Option<f64>,
}

pub fn tables(outcomes: &[Outcome]) -> Vec<Table<'_>> {
    let mut cases: BTreeMap<_, BTreeMap<_, Vec<_>>> = BTreeMap::new();
    for outcome @ Outcome { point, .. } in outcomes {
        let case = cases.entry((&point.case, point.requests, point.seed)).or_default();
        case.entry(&point.contender).or_default().push(outcome);
    }
    let tables = cases.into_iter().map(|((case, requests, seed), contenders)| {
        let mut curves: Vec<_> =
            contenders.into_iter().map(|(name, runs)| Curve::new(name, runs)).collect();
        let passed = |curve: &Curve| curve.capacity().passed.unwrap_or(0.0);
        curves.sort_by(|a, b| passed(b).total_cmp(&passed(a)));
        Table { title: format!("{case} (emulated, {requests} requests, seed {seed})"), curves }
    });
    tables.collect()
}

impl<'a> Table<'a> {
    /// Tailwise's capacity over the best peer's, and that peer.
    pub fn ratio(&self) -> Option<(f64, &Curve<'a>)> {
        let tailwise =
            self.curves.iter().find(|curve| curve.program() == Some(Program::Tailwise))?;
        let peer = self.curves.iter().find(|curve| curve.is_peer())?;
        Some((tailwise.capacity().passed? / peer.capacity().passed?, peer))
    }
}

impl<'a> Curve<'a> {
    /// Keeps the build raced last. At each rate the last run counts, a trusted one if any.
    fn new(contender: &'a str, mut runs: Vec<&'a Outcome>) -> Self {
        runs.reverse();
        let build = runs.first().and_then(|run| run.point.build.as_ref());
        runs.retain(|run| run.point.build.as_ref() == build);
        runs.sort_by(|a, b| {
            a.point
                .rate
                .total_cmp(&b.point.rate)
                .then(a.timeliness.starved.cmp(&b.timeliness.starved))
        });
        runs.dedup_by_key(|run| run.point.rate);
        Self { contender, runs }
    }

    fn program(&self) -> Option<Program> {
        Program::of(self.contender)
    }

    pub fn is_peer(&self) -> bool {
        !self.program().is_some_and(Program::is_tailwise)
    }

    pub fn trusted(&self) -> impl Iterator<Item = &'a Outcome> {
        self.runs.iter().copied().filter(|run| !run.timeliness.starved)
    }

    pub fn capacity(&self) -> Capacity {
        let rate = |run: &Outcome| run.point.rate;
        Capacity {
            passed: self.trusted().take_while(|run| run.score.passes()).last().map(rate),
            failed: self.trusted().find(|run| !run.score.passes()).map(rate),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Point, Timeliness};
    use crate::score::Score;

    fn run(contender: &str, rate: f64, missed: usize) -> Outcome {
        Outcome {
            point: Point { contender: contender.into(), rate, ..Point::default() },
            score: Score { scored: 1800, met: 1800 - missed, failed: missed, ..Score::default() },
            ..Outcome::default()
        }
    }

    fn capacity(runs: &[Outcome]) -> (Option<f64>, Option<f64>) {
        let Capacity { passed, failed } = tables(runs)[0].curves[0].capacity();
        (passed, failed)
    }

    #[test]
    fn a_pass_above_a_failure_does_not_count() {
        let runs = [(4.0, 0), (1.0, 0), (3.0, 19), (2.0, 18)].map(|(at, n)| run("nginx", at, n));
        assert_eq!(capacity(&runs), (Some(2.0), Some(3.0)));
        assert_eq!(capacity(&runs[..2]), (Some(4.0), None));
        assert_eq!(capacity(&runs[2..3]), (None, Some(3.0)));
    }

    #[test]
    fn a_starved_run_neither_passes_nor_fails_nor_replaces_a_trusted_one() {
        let timeliness = Timeliness { starved: true, ..Timeliness::default() };
        let starved = |rate, missed| Outcome { timeliness, ..run("smg", rate, missed) };
        let runs = [starved(1.0, 900), run("smg", 2.0, 0), starved(2.0, 900), starved(3.0, 0)];
        assert_eq!(capacity(&runs), (Some(2.0), None));
    }

    #[test]
    fn only_the_last_build_counts() {
        let mut runs = [run("tailwise", 1.0, 900), run("tailwise", 2.0, 0)];
        runs[1].point.build = Some("newer".into());
        assert_eq!(capacity(&runs), (Some(2.0), None));
    }

    #[test]
    fn the_ratio_is_to_the_best_peer_in_the_same_case() {
        let mut runs = [
            ("nginx", 1.0),
            ("tailwise", 5.0),
            ("smg:top3", 2.0),
            ("haproxy", 9.0),
            ("baseline", 4.0),
        ]
        .map(|(name, rate)| run(name, rate, 0));
        runs[3].point.case = "other".into();
        let tables = tables(&runs);
        let (ratio, peer) = tables[0].ratio().unwrap();
        assert_eq!((ratio, peer.contender), (2.5, "smg:top3"));
        assert!(tables[1].ratio().is_none());
    }
}
