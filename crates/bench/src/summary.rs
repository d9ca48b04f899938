//! The figures of one or more result files.

mod charts;
mod sheets;

use serde::Serialize;
use tailwise_analysis::Finding;
use tailwise_analysis::present::{Chart, Page};

use crate::changes::{self, Change};
use crate::compare::{self, Comparison};
use crate::contract::check_factors;
use crate::gate::{self, Gate};
use crate::measured::{Measured, Point};
use crate::method::Method;
use crate::unlike::{self, Pair};
use crate::{Load, Results, faults, findings};

/// What the user asks of a comparison.
#[derive(Default)]
pub struct Question {
    /// The factors under test, besides those that the files name.
    pub vary: Vec<String>,
    /// The share by which the second of two files may be worse than the first.
    pub max_regression: Option<f64>,
}

#[derive(Serialize)]
pub struct Summary {
    pub(crate) targets: Vec<Measured>,
    pub(crate) comparisons: Vec<Comparison>,
    /// From the first of two files to the second.
    pub(crate) changes: Vec<Change>,
    pub gate: Option<Gate>,
    pub(crate) findings: Vec<Finding>,
    notes: Vec<String>,
    #[serde(skip)]
    files: Vec<(String, Method)>,
}

impl Summary {
    /// Each result comes with a name, which tells its targets from others of the same name.
    pub fn of(files: &[(String, Results)], question: &Question) -> anyhow::Result<Self> {
        let (mut targets, mut notes) = (Vec::new(), Vec::new());
        for (nth, (file, results)) in files.iter().enumerate() {
            notes.extend(results.trace_note.clone().filter(|note| !notes.contains(note)));
            for contract in &results.targets {
                let namesakes = files
                    .iter()
                    .flat_map(|file| &file.1.targets)
                    .filter(|other| other.name == contract.name);
                let name = if namesakes.count() > 1 {
                    format!("{file}: {}", contract.name)
                } else {
                    contract.name.clone()
                };
                let measured = Measured::of(results, contract, &name, nth)?;
                notes.extend(stopped_early(&measured));
                targets.push(measured);
            }
        }
        check_factors(&question.vary, targets.iter().map(|target| &target.contract.labels))?;
        let pair = |[a, b]: [_; 2]| Pair::new(a, b, &question.vary);
        let matched = if files.len() == 2 { gate::matched(&targets) } else { Vec::new() };
        let matched: Vec<_> = matched.into_iter().map(pair).collect();
        let comparable = matched.iter().filter(|pair| pair.is_comparable()).map(|pair| pair.sides);
        let changes = changes::between(&comparable.collect::<Vec<_>>(), question.max_regression);
        let gate =
            question.max_regression.map(|most| Gate::judge(&targets, &matched, &changes, most));
        let pairs = if gate.is_some() { matched } else { every_pair(&targets).map(pair).collect() };
        // A gate asks whether the new result is worse, and not which wins.
        let (comparisons, verdicts) = compare::compare(if gate.is_some() { &[] } else { &pairs });
        let findings = (gate.iter().map(|gate| gate.finding.clone()))
            .chain(
                targets
                    .iter()
                    .zip(faults::of(&targets))
                    .flat_map(|(it, faults)| findings::of(it, faults)),
            )
            .chain(pairs.iter().filter_map(Pair::finding))
            .chain(unlike::unknowns(&pairs))
            .chain(verdicts)
            .collect();
        let files =
            files.iter().map(|(file, results)| (file.clone(), Method::of(results))).collect();
        Ok(Self { targets, comparisons, changes, gate, findings, notes, files })
    }

    /// Says which targets of a rerun are not what they were.
    pub fn note_changes_since(&mut self, earlier: &Results) {
        let both = earlier.targets.iter().zip(&self.targets);
        let changed = both.filter_map(|(earlier, now)| unlike::changed(earlier, &now.contract));
        self.findings.splice(..0, changed);
    }

    /// For CSV: each load of each target, with what it was measured on.
    pub fn rows(&self) -> impl Iterator<Item: Serialize> {
        self.targets.iter().flat_map(sheets::csv_rows)
    }

    pub fn charts(&self) -> Vec<Chart> {
        charts::of(&self.targets[..self.targets.len().min(Chart::MOST_SERIES)])
    }

    pub fn to_page(&self) -> Page {
        let (findings, charts) = (self.findings.clone(), self.charts());
        let mut page =
            Page { title: "Tailwise benchmark".into(), findings, charts, ..Page::default() };
        for (nth, (file, method)) in self.files.iter().enumerate() {
            page.sheets.push(method.sheet(file, (nth > 0).then(|| &self.files[0].1)));
        }
        page.sheets.push(sheets::contracts(&self.targets));
        page.add_rows("", self.points().map(|point| &point.figures));
        page.sheets.push(sheets::request_rates(self.points()));
        page.sheets.extend(sheets::spread(self.points()));
        page.sheets.extend(compare::sheet(&self.comparisons));
        if let [(base, _), (new, _)] = &self.files[..] {
            page.sheets.extend(changes::sheet(&self.changes, [base, new]));
        }
        page.notes.push("Goodput counts only the requests that met the SLO.".into());
        page.notes.extend(self.notes.iter().cloned());
        if self.points().any(|point| !point.complete) {
            page.notes.push(
                "A load marked (cut) was stopped early, without its slowest requests.".into(),
            );
        }
        if self.targets.len() > Chart::MOST_SERIES {
            page.notes.push(format!("Charts have the first {} targets.", Chart::MOST_SERIES));
        }
        page
    }

    fn points(&self) -> impl Iterator<Item = &Point> + Clone {
        self.targets.iter().flat_map(|target| &target.points)
    }
}

fn every_pair(targets: &[Measured]) -> impl Iterator<Item = [&Measured; 2]> {
    let each = targets.iter().enumerate();
    each.flat_map(|(at, later)| targets[..at].iter().map(move |earlier| [earlier, later]))
}

fn stopped_early(target: &Measured) -> Option<String> {
    let Load::Concurrency(levels) = &target.spec.load else { return None };
    let (last, name) = (target.points.last()?.concurrency?, &target.contract.name);
    (!target.was_interrupted && last < *levels.iter().max()?).then(|| {
        format!(
            "The sweep of {name} stopped after concurrency {last}, as its throughput had stopped \
             growing. Levels that are given with --concurrency are all run."
        )
    })
}
