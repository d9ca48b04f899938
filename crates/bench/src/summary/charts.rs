//! A benchmark's charts, with the intervals of its repeats as error bars.

use tailwise_analysis::present::{Axis, Chart, Dot};

use crate::interval::Interval;
use crate::measured::{Measured, Point, tpot_p99, ttft_p99};

const MOST_TICKS: f64 = 5.0;
/// Bars are cut at this multiple of the highest point, or one wild bar would flatten every curve.
const HEADROOM: f64 = 1.5;
const TOKENS: &str = "tokens a second; higher is better";

/// What a chart's x axis shows.
#[derive(Clone, Copy)]
enum Across {
    Concurrency,
    Rate,
    TotalOutput,
}

/// A figure of all repeats together, and its interval.
type Value = fn(&Point) -> (Option<f64>, Option<Interval>);

const PER_USER: Value = |it| (it.figures.per_user_tokens_per_s, it.intervals.per_user_tokens_per_s);

pub(super) fn of(targets: &[Measured]) -> Vec<Chart> {
    let is_open = targets.iter().flat_map(|it| &it.points).all(|point| point.rate.is_some());
    let load = if is_open { Across::Rate } else { Across::Concurrency };
    let kinds: [(_, _, _, _, Value); 8] = [
        ("throughput.svg", "Total output", TOKENS, load, |it| {
            (it.figures.output_tokens_per_s, it.intervals.output_tokens_per_s)
        }),
        ("per-user.svg", "Speed for each user", TOKENS, load, PER_USER),
        (
            "frontier.svg",
            "Speed for each user against total",
            TOKENS,
            Across::TotalOutput,
            PER_USER,
        ),
        (
            "goodput.svg",
            "Goodput",
            "requests a second inside the SLO; higher is better",
            load,
            |it| (it.goodput_per_s, it.intervals.goodput_per_s),
        ),
        ("ttft-p50.svg", "Wait for the first token", "median in ms; lower is better", load, |it| {
            (it.figures.ttft_ms.p50, it.intervals.ttft_p50_ms)
        }),
        (
            "tpot-p50.svg",
            "Time for each later token",
            "median in ms; lower is better",
            load,
            |it| (it.figures.tpot_ms.p50, it.intervals.tpot_p50_ms),
        ),
        ("ttft-p99.svg", "Wait for the first token", "P99 in ms; lower is better", load, |it| {
            (ttft_p99(&it.figures), it.intervals.ttft_p99_ms)
        }),
        ("tpot-p99.svg", "Time for each later token", "P99 in ms; lower is better", load, |it| {
            (tpot_p99(&it.figures), it.intervals.tpot_p99_ms)
        }),
    ];
    let chart = |(file, title, unit, across, value): (_, _, _, Across, Value)| {
        let dots = |target: &Measured| {
            let dot = |point: &Point| {
                let (y, interval) = value(point);
                Some(Dot {
                    x: across.of(point)?,
                    y: y?,
                    error_bar: interval.map(|interval| (interval.low, interval.high)),
                    is_hollow: point.figures.slo_held == Some(false),
                    tooltip: format!("{}: {}", target.contract.name, point.in_context()),
                })
            };
            target.complete_points().filter_map(dot).collect()
        };
        let series: Vec<Vec<_>> = targets.iter().map(dots).collect();
        let most = |pick: fn(&Dot) -> f64| series.iter().flatten().map(pick).fold(0.0, f64::max);
        let bars = most(|dot| dot.error_bar.map_or(dot.y, |(_, high)| high.max(dot.y)));
        let highest = Some(bars.min(HEADROOM * most(|dot| dot.y))).filter(|it| *it > 0.0)?;
        let (x_title, xs) = across.axis(most(|dot| dot.x));
        let names = targets.iter().map(|target| target.contract.name.clone()).collect();
        let axes = [xs, Axis::from_zero(highest, MOST_TICKS)];
        Some(Chart { file, title, unit, x_title, axes, names, series })
    };
    kinds.into_iter().filter_map(chart).collect()
}

impl Across {
    fn of(self, point: &Point) -> Option<f64> {
        match self {
            Self::Concurrency => {
                let level = point.concurrency.map(f64::from).or(point.figures.mean_concurrency);
                Some(level?.max(1.0).log2())
            }
            Self::Rate => point.rate,
            Self::TotalOutput => point.figures.output_tokens_per_s,
        }
    }

    fn axis(self, highest: f64) -> (&'static str, Axis) {
        match self {
            Self::Concurrency => ("requests at once", Axis::doubling(highest.exp2())),
            Self::Rate => ("requests sent a second", Axis::from_zero(highest, MOST_TICKS)),
            Self::TotalOutput => ("total tokens a second", Axis::from_zero(highest, MOST_TICKS)),
        }
    }
}
