//! The figures of one or more result files.

use std::time::Duration;

use serde::Serialize;
use tailwise_analysis::present::{Page, Sheet, figure};
use tailwise_analysis::{Curve, Finding, Key, Report, Row, crossings, of_curves};
use tailwise_core::Slo;

use crate::results::{Contract, Run};
use crate::{Results, compare};

#[derive(Serialize)]
pub struct Summary {
    pub(crate) targets: Vec<Measured>,
    findings: Vec<Finding>,
    #[serde(skip)]
    curves: Vec<Curve>,
}

/// One target of one file.
#[derive(Serialize)]
pub(crate) struct Measured {
    #[serde(flatten)]
    pub contract: Contract,
    pub points: Vec<Point>,
    /// For each repeat of a search; `None` if no rate held.
    pub highest_rates: Vec<Option<f64>>,
    /// Some repeat of a search ended with every rate held.
    pub limit_not_found: bool,
    #[serde(skip)]
    pub patience: Duration,
    /// The workload and the SLO, each in words that are equal if they are alike.
    #[serde(skip)]
    pub setting: [String; 2],
}

#[derive(Serialize)]
pub(crate) struct Point {
    pub concurrency: Option<u32>,
    pub rate: Option<f64>,
    /// Of all repeats together.
    pub figures: Row,
    pub repeats: Vec<Row>,
    pub generator_lag_ms: f32,
    #[serde(skip)]
    pub first_error: Option<String>,
    /// No repeat was cut short.
    pub complete: bool,
}

impl Summary {
    /// Each result comes with a name, which tells its targets from others of the same name.
    pub fn of(files: &[(String, Results)]) -> anyhow::Result<Self> {
        let (mut targets, mut curves) = (Vec::new(), Vec::new());
        for (file, results) in files {
            for contract in &results.targets {
                let namesakes =
                    files.iter().flat_map(|it| &it.1.targets).filter(|it| it.name == contract.name);
                let name = if namesakes.count() > 1 {
                    format!("{file}: {}", contract.name)
                } else {
                    contract.name.clone()
                };
                let measured = measure(results, contract, &name)?;
                let runs = results.runs.iter().filter(|run| run.target == contract.name);
                let total = Report::from_records(results.records_of(contract, runs), &[])?.total;
                let points =
                    measured.points.iter().filter(|it| it.complete).map(|it| it.figures.clone());
                curves.push(Curve::new(name, total, points.collect()));
                targets.push(measured);
            }
        }
        let mut findings = compare::findings(&targets);
        findings.extend(of_curves(&curves, &crossings(&curves)));
        Ok(Self { targets, findings, curves })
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
        page.sheets.extend(self.spread());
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
            let values =
                self.targets.iter().map(|it| value(&it.contract).unwrap_or("unknown".into()));
            [field.to_owned()].into_iter().chain(values).collect::<Vec<_>>()
        };
        let rows = vec![
            line("model", |it| Some(it.model.clone())),
            line("revision", |it| Some(it.revision.as_ref()?.chars().take(16).collect())),
            line("quantization", |it| it.quantization.clone()),
            line("tokenizer", |it| it.tokenizer.clone()),
            line("engine", |it| it.engine.clone()),
            line("version", |it| it.engine_version.clone()),
            line("context", |it| Some(it.context?.to_string())),
            line("slots", |it| Some(it.slots?.to_string())),
            line("hardware", |it| {
                let pairs = it.labels.iter().map(|(name, value)| format!("{name}={value}"));
                pairs.reduce(|all, pair| format!("{all}, {pair}"))
            }),
        ];
        let headings = line("", |it| Some(it.name.clone()));
        Sheet { title: "Measured on".into(), name_columns: headings.len(), headings, rows }
    }

    fn spread(&self) -> Option<Sheet> {
        let row = |point: &Point| {
            let range = |pick: fn(&Row) -> Option<f64>| {
                let values = || point.repeats.iter().filter_map(pick);
                format!(
                    "{}-{}",
                    figure(values().reduce(f64::min)),
                    figure(values().reduce(f64::max))
                )
            };
            let names = point.figures.keys.iter().filter_map(|(_, name)| name.clone());
            let ranges = [
                range(|it| it.output_tokens_per_s),
                range(|it| it.ttft_ms.p50),
                range(|it| it.ttft_ms.p99),
                range(|it| it.tpot_ms.p50),
            ];
            names.chain([point.repeats.len().to_string()]).chain(ranges).collect()
        };
        let rows: Vec<_> = self.points().filter(|point| point.repeats.len() > 1).map(row).collect();
        let headings = [
            "backend",
            "load",
            "repeats",
            "output\ntok/s",
            "TTFT ms\np50",
            "TTFT ms\np99",
            "TPOT ms\np50",
        ];
        let (title, headings) = ("Spread over repeats".into(), headings.map(Into::into).into());
        (!rows.is_empty()).then_some(Sheet { title, headings, name_columns: 2, rows })
    }
}

fn measure(results: &Results, contract: &Contract, name: &str) -> anyhow::Result<Measured> {
    let mut runs: Vec<_> = results.runs.iter().filter(|run| run.target == contract.name).collect();
    let amount = |run: &Run| run.rate.or(run.concurrency.map(f64::from)).unwrap_or(0.0);
    runs.sort_by(|a, b| amount(a).total_cmp(&amount(b)));
    let point = |repeats: &[&Run]| {
        let complete = repeats.iter().all(|run| run.complete);
        let load = repeats[0].load() + if complete { "" } else { " (cut)" };
        let row = |runs: &[&Run]| {
            let total =
                Report::from_records(results.records_of(contract, runs.iter().copied()), &[])?
                    .total;
            anyhow::Ok(Row {
                keys: vec![(Key::Backend, Some(name.into())), (Key::Load, Some(load.clone()))],
                ..total
            })
        };
        anyhow::Ok(Point {
            concurrency: repeats[0].concurrency,
            rate: repeats[0].rate,
            figures: row(repeats)?,
            repeats: repeats.chunks(1).map(row).collect::<Result<_, _>>()?,
            generator_lag_ms: repeats
                .iter()
                .filter_map(|it| it.generator_lag_ms)
                .fold(0.0, f32::max),
            first_error: repeats.iter().flat_map(|it| &it.requests).find_map(|it| it.error.clone()),
            complete,
        })
    };
    let searches = results.searches.iter().filter(|search| search.target == contract.name);
    let spec = &results.spec;
    let workload = results.trace_hash.as_ref().map_or_else(
        || serde_json::to_string(&spec.workload),
        |hash| Ok(format!("the trace {hash}")),
    )?;
    Ok(Measured {
        contract: Contract { name: name.into(), ..contract.clone() },
        points: runs
            .chunk_by(|a, b| amount(a) == amount(b))
            .map(point)
            .collect::<Result<_, _>>()?,
        highest_rates: searches.clone().map(|search| search.held).collect(),
        limit_not_found: searches.clone().any(|search| search.failed.is_none()),
        patience: Slo::from(spec.slo).patience(),
        setting: [
            workload + if spec.completions { " as completions" } else { "" },
            serde_json::to_string(&spec.slo)?,
        ],
    })
}

impl Run {
    pub fn load(&self) -> String {
        match (self.concurrency, self.rate) {
            (Some(concurrency), _) => format!("{concurrency} at once"),
            (None, rate) => format!("{} req/s", (rate.unwrap_or(0.0) * 1e4).round() / 1e4),
        }
    }
}
