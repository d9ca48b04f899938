//! Curves as inline SVG, against concurrency on an axis that doubles.

use super::html::escape;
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

pub(super) fn legend(curves: &[&Curve]) -> String {
    let entry = |(nth, curve): (usize, &&Curve)| {
        format!("<span><i class=\"s{nth}\"></i>{}</span>", escape(&curve.backend))
    };
    format!(
        "<p class=\"legend\">{}</p>\n",
        curves.iter().enumerate().map(entry).collect::<String>()
    )
}

pub(super) fn chart(kind: &Kind, curves: &[&Curve]) -> Option<String> {
    let points = || curves.iter().flat_map(|curve| curve.sound_points());
    let highest =
        points().filter_map(kind.value).reduce(f64::max).filter(|highest| *highest > 0.0)?;
    let doublings = points().map(Row::concurrency).fold(2.0, f64::max).log2().ceil();
    let step = round_up(highest / 5.0);
    let steps = (highest / step).ceil();
    let [left, top, right, bottom] = PLOT;
    let x = |concurrency: f64| left + (right - left) * concurrency.max(1.0).log2() / doublings;
    let y = |value: f64| bottom - (bottom - top) * value / (steps * step);

    let mut svg = String::new();
    for value in (0..=steps as u32).map(|nth| f64::from(nth) * step) {
        let (y, digits) = (y(value), (-step.log10()).ceil().max(0.0) as usize);
        svg += &format!(
            "<line x1=\"{left}\" x2=\"{right}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>\
             <text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{value:.digits$}</text>\n",
            left - 8.0,
            y + 4.0
        );
    }
    let label = |x: f64, below: f64, text: &str| {
        format!(
            "<text x=\"{x:.1}\" y=\"{}\" text-anchor=\"middle\">{text}</text>\n",
            bottom + below
        )
    };
    for concurrency in (0..=doublings as i32).map(|nth| 2f64.powi(nth)) {
        svg += &label(x(concurrency), 18.0, &concurrency.to_string());
    }
    svg += &label((left + right) / 2.0, 38.0, "requests at once");
    for (nth, curve) in curves.iter().enumerate() {
        let (mut line, mut dots) = (String::new(), String::new());
        for (row, value) in curve.sound_points().filter_map(|row| Some((row, (kind.value)(row)?))) {
            let (x, y) = (x(row.concurrency()), y(value));
            let class = if row.slo_held == Some(false) { " class=\"missed\"" } else { "" };
            let tip = escape(&format!("{}: {}", curve.backend, in_context(row)));
            line += &format!("{x:.1},{y:.1} ");
            dots += &format!(
                "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"4\"{class}><title>{tip}</title></circle>\n"
            );
        }
        svg += &format!("<g class=\"s{nth}\"><polyline points=\"{line}\"/>\n{dots}</g>\n");
    }
    let (Kind { title, unit, .. }, (width, height)) = (kind, SIZE);
    Some(format!(
        "<figure><figcaption>{title}<small>{unit}</small></figcaption>\n\
         <svg viewBox=\"0 0 {width} {height}\" role=\"img\" aria-label=\"{title}\">\n{svg}</svg></figure>\n"
    ))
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
