//! The runs in a results file, by case, contender and number of agents.

use std::collections::BTreeMap;

use super::heat::Outcome;
use super::score::median;

/// One case's curves, by contender.
pub type Table<'a> = BTreeMap<&'a str, Curve<'a>>;
/// By the number of agents.
pub type Curve<'a> = BTreeMap<u16, Cell<'a>>;

/// The runs that differ only in their seed, by seed.
#[derive(Default)]
pub struct Cell<'a>(BTreeMap<u64, &'a Outcome>);

/// By case. Keeps each contender's last build, and the last run of each seed that was not starved.
pub fn tables(outcomes: &[Outcome]) -> BTreeMap<&str, Table<'_>> {
    let points = outcomes.iter().map(|run| &run.point);
    let last_builds: BTreeMap<_, _> =
        points.map(|point| ((&point.case, &point.contender), &point.build)).collect();
    let mut tables = BTreeMap::<_, Table>::new();
    for run @ Outcome { point, .. } in outcomes {
        if !run.timeliness.starved && *last_builds[&(&point.case, &point.contender)] == point.build
        {
            let curve =
                tables.entry(&*point.case).or_default().entry(&point.contender).or_default();
            curve.entry(point.agents).or_default().0.insert(point.seed, run);
        }
    }
    tables
}

impl Cell<'_> {
    pub fn runs(&self) -> usize {
        self.0.len()
    }

    pub fn median(&self, figure: fn(&Outcome) -> f64) -> f64 {
        median(self.0.values().map(|run| figure(run)))
    }

    pub fn highest(&self, figure: fn(&Outcome) -> f64) -> f64 {
        self.0.values().map(|run| figure(run)).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_the_trusted_runs_of_the_last_build_one_for_each_seed() {
        let runs = [
            ("old", 7, 9.0, false),
            ("new", 0, 8.0, false),
            ("new", 0, 1.0, false),
            ("new", 1, 6.0, false),
            ("new", 2, 2.0, false),
            ("new", 2, 0.1, true),
        ]
        .map(|(build, seed, turns_per_s, starved)| {
            let mut run = Outcome::default();
            (run.point.build, run.point.seed) = (Some(build.into()), seed);
            (run.score.turns_per_s, run.timeliness.starved) = (turns_per_s, starved);
            run
        });
        let (cell, rate) = (&tables(&runs)[""][""][&0], |run: &Outcome| run.score.turns_per_s);
        assert_eq!((cell.runs(), cell.median(rate), cell.highest(rate)), (3, 2.0, 6.0));
    }
}
