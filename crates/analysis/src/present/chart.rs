//! Curves as inline SVG, against concurrency on an axis that doubles.

use maud::{Markup, html};

use super::plot::{Axis, Dot, plot};
use super::text::printable;
use crate::findings::in_context;
use crate::{Curve, Row};

const SIZE: (f64, f64) = (480.0, 270.0);

pub(super) struct Kind {
    title: &'static str,
    unit: &'static str,
    value: fn(&Row) -> Option<f64>,
}

pub(super) const CHARTS: [Kind; 4] = [
    Kind {
        title: "Total output",
        unit: "tokens a second; higher is better",
        value: |row| row.output_tokens_per_s,
    },
    Kind {
        title: "Speed for each user",
        unit: "tokens a second; higher is better",
        value: |row| row.per_user_tokens_per_s,
    },
    Kind {
        title: "Wait for the first token",
        unit: "P99 in ms; lower is better",
        value: |row| row.ttft_ms.p99,
    },
    Kind {
        title: "Time for each later token",
        unit: "P99 in ms; lower is better",
        value: |row| row.tpot_ms.p99,
    },
];

pub(super) fn legend(curves: &[&Curve]) -> Markup {
    html! {
        p.legend {
            @for (nth, curve) in curves.iter().enumerate() {
                span { i class={ "s" (nth) } {} (printable(&curve.backend)) }
            }
        }
    }
}

pub(super) fn chart(kind: &Kind, curves: &[&Curve]) -> Option<Markup> {
    let points = || curves.iter().flat_map(|curve| curve.sound_points());
    let highest =
        points().filter_map(kind.value).reduce(f64::max).filter(|highest| *highest > 0.0)?;
    let doublings = points().map(Row::concurrency).fold(2.0, f64::max).log2().ceil();
    let ticks = (0..=doublings as i32).map(|nth| (nth.into(), 2f64.powi(nth).to_string()));
    let axes = [Axis(ticks.collect()), Axis::from_zero(highest, 5.0)];
    let dots = |curve: &&Curve| {
        let dot = |row: &Row| {
            Some(Dot {
                x: row.concurrency().max(1.0).log2(),
                y: (kind.value)(row)?,
                is_hollow: row.slo_held == Some(false),
                tooltip: printable(&format!("{}: {}", curve.backend, in_context(row))),
            })
        };
        curve.sound_points().filter_map(dot).collect()
    };
    let series: Vec<_> = curves.iter().map(dots).collect();
    Some(html! {
        figure {
            figcaption { (kind.title) small { (kind.unit) } }
            svg viewBox={ "0 0 " (SIZE.0) " " (SIZE.1) } role="img" aria-label=(kind.title) {
                (plot(SIZE, "requests at once", axes, &series))
            }
        }
    })
}
