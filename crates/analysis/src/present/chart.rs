//! Curves as inline SVG, against concurrency on an axis that doubles.

use maud::{Markup, html};

use super::text::printable;
use crate::findings::in_context;
use crate::{Curve, Row};

const SIZE: (f64, f64) = (480.0, 270.0);
/// Left, top, right and bottom.
const PLOT: [f64; 4] = [56.0, 10.0, 466.0, 226.0];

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
    let step = round_up(highest / 5.0);
    let steps = (highest / step).ceil();
    let [left, top, right, bottom] = PLOT;
    let x = |concurrency: f64| left + (right - left) * concurrency.max(1.0).log2() / doublings;
    let y = |value: f64| bottom - (bottom - top) * value / (steps * step);

    let digits = (-step.log10()).ceil().max(0.0) as usize;
    let label = |x: f64, below: f64, text: &str| {
        html! { text x=(coordinate(x)) y=(bottom + below) text-anchor="middle" { (text) } }
    };
    let axes = html! {
        @for value in (0..=steps as u32).map(|nth| f64::from(nth) * step) {
            line x1=(left) x2=(right) y1=(coordinate(y(value))) y2=(coordinate(y(value))) {}
            text x=(left - 8.0) y=(coordinate(y(value) + 4.0)) text-anchor="end" {
                (format!("{value:.digits$}"))
            }
        }
        @for concurrency in (0..=doublings as i32).map(|nth| 2f64.powi(nth)) {
            (label(x(concurrency), 18.0, &concurrency.to_string()))
        }
        (label((left + right) / 2.0, 38.0, "requests at once"))
    };
    let position = |row: &Row| Some((x(row.concurrency()), y((kind.value)(row)?)));
    Some(html! {
        figure {
            figcaption { (kind.title) small { (kind.unit) } }
            svg viewBox={ "0 0 " (SIZE.0) " " (SIZE.1) } role="img" aria-label=(kind.title) {
                (axes)
                @for (nth, curve) in curves.iter().enumerate() {
                    g class={ "s" (nth) } { (series(curve, position)) }
                }
            }
        }
    })
}

/// One curve's line, and a dot with a tooltip for each of its points.
fn series(curve: &Curve, position: impl Fn(&Row) -> Option<(f64, f64)>) -> Markup {
    let points: Vec<_> =
        curve.sound_points().filter_map(|row| Some((row, position(row)?))).collect();
    let line: String = points.iter().map(|(_, (x, y))| format!("{x:.1},{y:.1} ")).collect();
    html! {
        polyline points=(line) {}
        @for (row, (x, y)) in points {
            @let class = (row.slo_held == Some(false)).then_some("missed");
            circle cx=(coordinate(x)) cy=(coordinate(y)) r="4" class=[class] {
                title { (printable(&format!("{}: {}", curve.backend, in_context(row)))) }
            }
        }
    }
}

fn coordinate(pixels: f64) -> String {
    format!("{pixels:.1}")
}

/// To 1, 2 or 5 times a power of ten.
fn round_up(value: f64) -> f64 {
    let decade = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|digit| digit * decade)
        .into_iter()
        .find(|round| *round >= value)
        .unwrap_or(10.0 * decade)
}
