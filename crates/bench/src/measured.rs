//! One target's figures at each load, from its runs.

use serde::Serialize;
use tailwise_analysis::present::figure;
use tailwise_analysis::{Key, Report, Row};
use tailwise_diagnosis::Subject;

use crate::contract::Contract;
use crate::interval::Interval;
use crate::method::Method;
use crate::results::Run;
use crate::search::Search;
use crate::{Results, Spec, faults, queue};

/// One target of one file.
#[derive(Serialize)]
pub(crate) struct Measured {
    #[serde(flatten)]
    pub contract: Contract,
    pub method: Method,
    /// By rising load.
    pub points: Vec<Point>,
    /// For each repeat of a search; `None` if no rate held.
    pub highest_rates: Vec<Option<f64>>,
    /// Some repeat of a search ended with every rate held.
    pub limit_not_found: bool,
    #[serde(skip)]
    pub searches: Vec<Search>,
    /// Which of the files that are shown together it is from.
    #[serde(skip)]
    pub file: usize,
    /// Its name in that file.
    #[serde(skip)]
    pub target: String,
    #[serde(skip)]
    pub spec: Spec,
    #[serde(skip)]
    pub was_interrupted: bool,
    #[serde(skip)]
    pub subject: Subject,
}

#[derive(Serialize)]
pub(crate) struct Point {
    pub concurrency: Option<u32>,
    pub rate: Option<f64>,
    /// Of all repeats together.
    pub figures: Row,
    /// Of the requests that succeeded.
    pub requests_per_s: Option<f64>,
    /// Of the requests that met the SLO.
    pub goodput_per_s: Option<f64>,
    pub repeats: Vec<Row>,
    pub intervals: Intervals,
    /// At this rate, requests piled up in most repeats.
    pub queue_grows: bool,
    pub generator_lag_ms: f32,
    #[serde(skip)]
    pub first_error: Option<String>,
    /// No repeat was cut short.
    pub complete: bool,
}

/// Each is `None` with one repeat, or with runs too short for the figure.
#[derive(Serialize)]
pub(crate) struct Intervals {
    pub output_tokens_per_s: Option<Interval>,
    pub per_user_tokens_per_s: Option<Interval>,
    pub requests_per_s: Option<Interval>,
    pub goodput_per_s: Option<Interval>,
    pub ttft_p50_ms: Option<Interval>,
    pub ttft_p99_ms: Option<Interval>,
    pub tpot_p50_ms: Option<Interval>,
    pub tpot_p99_ms: Option<Interval>,
}

impl Measured {
    pub fn of(
        results: &Results,
        contract: &Contract,
        name: &str,
        file: usize,
    ) -> anyhow::Result<Self> {
        let mut runs: Vec<_> =
            results.runs.iter().filter(|run| run.target == contract.name).collect();
        let amount = |run: &Run| run.rate.or(run.concurrency.map(f64::from)).unwrap_or(0.0);
        runs.sort_by(|a, b| amount(a).total_cmp(&amount(b)));
        let points = runs.chunk_by(|a, b| amount(a) == amount(b));
        let searches = results.searches.iter().filter(|search| search.target == contract.name);
        Ok(Self {
            contract: Contract { name: name.into(), ..contract.clone() },
            method: Method::of(results),
            points: points
                .map(|repeats| Point::of(results, contract, name, repeats))
                .collect::<Result<_, _>>()?,
            highest_rates: searches.clone().map(|search| search.held).collect(),
            limit_not_found: searches.clone().any(|search| search.failed.is_none()),
            searches: searches.cloned().collect(),
            file,
            target: contract.name.clone(),
            spec: results.spec.clone(),
            was_interrupted: !results.complete,
            subject: faults::subject(results, contract, name, &runs),
        })
    }

    pub fn complete_points(&self) -> impl DoubleEndedIterator<Item = &Point> + Clone {
        self.points.iter().filter(|point| point.complete)
    }

    /// This one's point and the other's, at each load that both completed.
    pub fn points_shared_with<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a Point, &'a Point)> {
        self.complete_points().filter_map(|own| Some((own, other.point_like(own)?)))
    }

    /// Its own complete point at the load of another's.
    pub fn point_like(&self, other: &Point) -> Option<&Point> {
        self.complete_points()
            .find(|it| (it.concurrency, it.rate) == (other.concurrency, other.rate))
    }
}

impl Point {
    fn of(
        results: &Results,
        contract: &Contract,
        name: &str,
        runs: &[&Run],
    ) -> anyhow::Result<Self> {
        let complete = runs.iter().all(|run| run.complete);
        let load = runs[0].load() + if complete { "" } else { " (cut)" };
        let least_requests = results.spec.slo.least_requests() as u64;
        let row = |runs: &[&Run]| {
            let records = results.records_of(contract, runs.iter().copied());
            let total = Report::from_records(records, &[])?.total;
            let is_enough = total.slo_met + total.slo_missed >= least_requests;
            anyhow::Ok(Row {
                keys: vec![(Key::Backend, Some(name.into())), (Key::Load, Some(load.clone()))],
                slo_held: total.slo_held.filter(|held| !held || is_enough),
                ..total
            })
        };
        let figures = row(runs)?;
        let repeats = match runs {
            [_] => vec![figures.clone()],
            _ => runs.chunks(1).map(row).collect::<Result<_, _>>()?,
        };
        let interval = |pick: fn(&Row) -> Option<f64>| {
            Interval::of(repeats.iter().map(pick)).filter(|_| complete)
        };
        let growing = runs.iter().filter(|run| run.rate.is_some() && queue::grows(&run.requests));
        Ok(Self {
            concurrency: runs[0].concurrency,
            rate: runs[0].rate,
            intervals: Intervals {
                output_tokens_per_s: interval(|row| row.output_tokens_per_s),
                per_user_tokens_per_s: interval(|row| row.per_user_tokens_per_s),
                requests_per_s: interval(requests_per_s),
                goodput_per_s: interval(goodput_per_s),
                ttft_p50_ms: interval(|row| row.ttft_ms.p50),
                ttft_p99_ms: interval(ttft_p99),
                tpot_p50_ms: interval(|row| row.tpot_ms.p50),
                tpot_p99_ms: interval(tpot_p99),
            },
            requests_per_s: requests_per_s(&figures),
            goodput_per_s: goodput_per_s(&figures),
            figures,
            repeats,
            queue_grows: 2 * growing.count() > runs.len(),
            generator_lag_ms: runs
                .iter()
                .filter_map(|run| run.generator_lag_ms)
                .fold(0.0, f32::max),
            first_error: runs
                .iter()
                .flat_map(|run| &run.requests)
                .find_map(|sample| sample.error.clone()),
            complete,
        })
    }

    /// The load that was asked for. The mean concurrency is lower, as each run fills and drains.
    pub fn load(&self) -> String {
        match self.concurrency {
            Some(level) => format!("concurrency {level}"),
            None => self.short_load().into(),
        }
    }

    /// As tables have it.
    pub fn short_load(&self) -> &str {
        self.figures.key(Key::Load).unwrap_or_default()
    }

    /// Its throughput, with the conditions that it was measured under.
    pub fn in_context(&self) -> String {
        let row = &self.figures;
        let (percentile, ttft) = ttft_p99(row).map_or((50, row.ttft_ms.p50), |ms| (99, Some(ms)));
        format!(
            "{} tok/s at {} ({} per user, {:.0} tokens in and {:.0} out, TTFT p{percentile} {} ms)",
            figure(row.output_tokens_per_s),
            self.load(),
            figure(row.per_user_tokens_per_s),
            row.mean_prompt_tokens.unwrap_or(0.0),
            row.mean_output_tokens.unwrap_or(0.0),
            figure(ttft),
        )
    }
}

fn requests_per_s(row: &Row) -> Option<f64> {
    per_second(row.ok, row)
}

fn goodput_per_s(row: &Row) -> Option<f64> {
    row.slo_attainment.and(per_second(row.slo_met, row))
}

fn per_second(count: u64, row: &Row) -> Option<f64> {
    let (first, last) = row.window.filter(|(first, last)| last > first)?;
    Some(count as f64 / (last - first).as_secs_f64())
}

pub(crate) fn tpot_p99(row: &Row) -> Option<f64> {
    row.tpot_ms.p99.filter(|_| !row.few_samples.contains(&"tpot_ms"))
}

pub(crate) fn ttft_p99(row: &Row) -> Option<f64> {
    row.ttft_ms.p99.filter(|_| !row.few_samples.contains(&"ttft_ms"))
}

impl Run {
    pub fn load(&self) -> String {
        match (self.concurrency, self.rate) {
            (Some(concurrency), _) => format!("{concurrency} at once"),
            (None, rate) => format!("{} req/s", (rate.unwrap_or(0.0) * 1e4).round() / 1e4),
        }
    }
}
