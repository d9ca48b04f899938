//! The arms' latencies, drawn for the HTML report.

use super::{ArmReport, ExperimentReport};
use crate::Latency;
use crate::present::{Axis, Chart, Dot, figure};

const PERCENTILES: [&str; 3] = ["p50", "p95", "p99"];

/// A file's name, a title and the latency.
type Kind = (&'static str, &'static str, fn(&ArmReport) -> Latency);

const KINDS: [Kind; 3] = [
    ("ttft.svg", "Wait for the first token", |arm| arm.ttft_ms),
    ("tpot.svg", "Time for each later token", |arm| arm.tpot_ms),
    ("e2e.svg", "End to end", |arm| arm.e2e_ms),
];

impl ExperimentReport {
    pub(super) fn charts(&self) -> Vec<Chart> {
        KINDS.into_iter().filter_map(|kind| self.chart(kind)).collect()
    }

    fn chart(&self, (file, title, latency): Kind) -> Option<Chart> {
        let dots = |arm: &ArmReport| {
            let Latency { p50, p95, p99, .. } = latency(arm);
            let dot = |((x, name), ms): ((u8, &str), Option<f64>)| {
                let tooltip = format!("{}: {name} {} ms", arm.arm.name, figure(ms));
                Some(Dot { error_bar: None, x: x.into(), y: ms?, is_hollow: false, tooltip })
            };
            (0..).zip(PERCENTILES).zip([p50, p95, p99]).filter_map(dot).collect::<Vec<_>>()
        };
        let series: Vec<_> = self.arms.iter().map(dots).collect();
        let highest = series.iter().flatten().map(|dot| dot.y).reduce(f64::max);
        let ticks = (0u8..).zip(PERCENTILES).map(|(x, name)| (x.into(), name.into()));
        Some(Chart {
            file,
            title,
            unit: "ms; lower is better",
            x_title: "percentile",
            axes: [Axis(ticks.collect()), Axis::from_zero(highest.filter(|it| *it > 0.0)?, 5.0)],
            names: self.arms.iter().map(|arm| arm.arm.name.clone()).collect(),
            series,
        })
    }
}
