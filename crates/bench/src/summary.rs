//! The figures of one or more result files.

use serde::Serialize;
use tailwise_analysis::present::{Page, Sheet};
use tailwise_analysis::{Curve, Finding, Report, Row};

use crate::compare::{self, Comparison};
use crate::measured::{Intervals, Measured, Point};
use crate::results::Contract;
use crate::{Load, Results, findings};

#[derive(Serialize)]
pub struct Summary {
    pub(crate) targets: Vec<Measured>,
    pub(crate) comparisons: Vec<Comparison>,
    pub(crate) findings: Vec<Finding>,
    notes: Vec<String>,
    #[serde(skip)]
    curves: Vec<Curve>,
}

impl Summary {
    /// Each result comes with a name, which tells its targets from others of the same name.
    pub fn of(files: &[(String, Results)]) -> anyhow::Result<Self> {
        let (mut targets, mut curves, mut notes) = (Vec::new(), Vec::new(), Vec::new());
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
                notes.extend(stopped_early(results, &measured));
                let runs = results.runs.iter().filter(|run| run.target == contract.name);
                let total = Report::from_records(results.records_of(contract, runs), &[])?.total;
                let points = measured.complete_points().map(|point| point.figures.clone());
                curves.push(Curve::new(name, total, points.collect()));
                targets.push(measured);
            }
        }
        let (comparisons, verdicts) = compare::compare(&targets);
        let findings = targets.iter().flat_map(findings::of).chain(verdicts).collect();
        Ok(Self { targets, comparisons, findings, notes, curves })
    }

    pub fn rows(&self) -> Vec<Row> {
        self.points().map(|point| point.figures.clone()).collect()
    }

    pub fn to_page(&self) -> Page {
        let (findings, curves) = (self.findings.clone(), self.curves.clone());
        let mut page =
            Page { title: "Tailwise benchmark".into(), findings, curves, ..Page::default() };
        page.sheets.push(self.contracts());
        page.add_rows("", self.points().map(|point| &point.figures));
        page.sheets.extend(self.spread().into_iter().chain(compare::sheet(&self.comparisons)));
        page.notes.extend(self.notes.iter().cloned());
        if self.points().any(|point| !point.complete) {
            page.notes.push(
                "A load marked (cut) was stopped early, without its slowest requests.".into(),
            );
        }
        page
    }

    fn points(&self) -> impl Iterator<Item = &Point> + Clone {
        self.targets.iter().flat_map(|target| &target.points)
    }

    fn contracts(&self) -> Sheet {
        let line = |field: &str, value: fn(&Contract) -> Option<String>| {
            let values = self
                .targets
                .iter()
                .map(|target| value(&target.contract).unwrap_or("unknown".into()));
            [field.to_owned()].into_iter().chain(values).collect::<Vec<_>>()
        };
        let rows = vec![
            line("model", |contract| Some(contract.model.clone())),
            line("revision", |contract| {
                Some(contract.revision.as_ref()?.chars().take(16).collect())
            }),
            line("quantization", |contract| contract.quantization.clone()),
            line("tokenizer", |contract| contract.tokenizer.clone()),
            line("engine", |contract| contract.engine.clone()),
            line("version", |contract| contract.engine_version.clone()),
            line("context", |contract| Some(contract.context?.to_string())),
            line("slots", |contract| Some(contract.slots?.to_string())),
            line("hardware", |contract| {
                let pairs = contract.labels.iter().map(|(name, value)| format!("{name}={value}"));
                pairs.reduce(|all, pair| format!("{all}, {pair}"))
            }),
        ];
        let headings = line("", |contract| Some(contract.name.clone()));
        Sheet { title: "Measured on".into(), name_columns: headings.len(), headings, rows }
    }

    fn spread(&self) -> Option<Sheet> {
        let row = |point: &Point| {
            let Intervals { output_tokens_per_s, ttft_p50_ms, ttft_p99_ms, tpot_p50_ms } =
                point.intervals;
            let intervals = [output_tokens_per_s, ttft_p50_ms, ttft_p99_ms, tpot_p50_ms]
                .map(|interval| interval.map_or("-".into(), |interval| interval.ends()));
            let names = point.figures.keys.iter().filter_map(|(_, name)| name.clone());
            names.chain([point.repeats.len().to_string()]).chain(intervals).collect()
        };
        let repeated = self.points().filter(|point| point.complete && point.repeats.len() > 1);
        let rows: Vec<_> = repeated.map(row).collect();
        let headings = [
            "backend",
            "load",
            "repeats",
            "output\ntok/s",
            "TTFT ms\np50",
            "TTFT ms\np99",
            "TPOT ms\np50",
        ];
        let (title, headings) =
            ("Spread over repeats, as 95% intervals".into(), headings.map(Into::into).into());
        (!rows.is_empty()).then_some(Sheet { title, headings, name_columns: 2, rows })
    }
}

fn stopped_early(results: &Results, target: &Measured) -> Option<String> {
    let Load::Concurrency(levels) = &results.spec.load else { return None };
    let (last, name) = (target.points.last()?.concurrency?, &target.contract.name);
    (results.complete && last < *levels.iter().max()?).then(|| {
        format!(
            "The sweep of {name} stopped after concurrency {last}, as its throughput had stopped \
             growing. Levels that are given with --concurrency are all run."
        )
    })
}
