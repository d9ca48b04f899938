//! The arms' latencies, drawn for the HTML report.

use maud::{Markup, html};

use super::{ArmReport, ExperimentReport};
use crate::Latency;
use crate::present::{Axis, Dot, figure, plot};

const SIZE: (f64, f64) = (480.0, 270.0);
const PERCENTILES: [&str; 3] = ["p50", "p95", "p99"];

impl ExperimentReport {
    pub fn to_html(&self) -> String {
        let charts = [
            self.chart("Wait for the first token", |arm| arm.ttft_ms),
            self.chart("Time for each later token", |arm| arm.tpot_ms),
            self.chart("End to end", |arm| arm.e2e_ms),
        ];
        self.to_page().to_html_with(html! {
            @if charts.iter().any(Option::is_some) {
                h2 { "Latencies" }
                p.legend {
                    @for (nth, arm) in self.arms.iter().enumerate() {
                        span { i class={ "s" (nth) } {} (arm.arm.name) }
                    }
                }
                div.charts { @for chart in charts.into_iter().flatten() { (chart) } }
            }
        })
    }

    fn chart(&self, title: &str, latency: fn(&ArmReport) -> Latency) -> Option<Markup> {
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
        let axes = [Axis(ticks.collect()), Axis::from_zero(highest.filter(|it| *it > 0.0)?, 5.0)];
        Some(html! {
            figure {
                figcaption { (title) small { "ms; lower is better" } }
                svg viewBox={ "0 0 " (SIZE.0) " " (SIZE.1) } role="img" aria-label=(title) {
                    (plot(SIZE, "percentile", axes, &series))
                }
            }
        })
    }
}
