//! Line charts as SVG elements. The caller's stylesheet colours them: series `n` has class `sn`.

use maud::{Markup, html};

/// Room for the labels on the left, top, right and bottom.
const MARGINS: [f64; 4] = [56.0, 10.0, 14.0, 44.0];

/// Labelled values in rising order. It is linear from the first to the last.
#[derive(Clone)]
pub struct Axis(pub Vec<(f64, String)>);

impl Axis {
    /// In at most `most_steps` steps of 1, 2 or 5 times a power of ten.
    pub fn from_zero(highest: f64, most_steps: f64) -> Self {
        let least = highest / most_steps;
        let decade = 10f64.powf(least.log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * decade);
        let step = steps.find(|step| *step >= least).unwrap_or(10.0 * decade);
        let digits = (-step.log10()).ceil().max(0.0) as usize;
        let values = (0..=(highest / step).ceil() as u32).map(|nth| f64::from(nth) * step);
        Self(values.map(|value| (value, format!("{value:.digits$}"))).collect())
    }

    /// 1, 2, 4 and so on, for dots that are placed at their logarithm to base 2.
    pub fn doubling(highest: f64) -> Self {
        let doublings = highest.max(2.0).log2().ceil() as i32;
        Self((0..=doublings).map(|nth| (nth.into(), 2f64.powi(nth).to_string())).collect())
    }

    /// A value beyond either end sits on it.
    fn pixels(&self, value: f64, from: f64, to: f64) -> f64 {
        let [(first, _), .., (last, _)] = self.0[..] else { return from };
        let share = ((value - first) / (last - first)).clamp(0.0, 1.0);
        ((from + (to - from) * share) * 10.0).round() / 10.0
    }
}

pub struct Dot {
    pub x: f64,
    pub y: f64,
    /// The lowest and the highest `y`.
    pub error_bar: Option<(f64, f64)>,
    pub is_hollow: bool,
    pub tooltip: String,
}

pub fn plot(size: (f64, f64), x_title: &str, [xs, ys]: [Axis; 2], series: &[Vec<Dot>]) -> Markup {
    let [left, top, right, bottom] = MARGINS;
    let (right, bottom) = (size.0 - right, size.1 - bottom);
    let (x, y) = (|value| xs.pixels(value, left, right), |value| ys.pixels(value, bottom, top));
    let point = |dot: &Dot| format!("{},{} ", x(dot.x), y(dot.y));
    let error_bar = |dot: &Dot| {
        let (low, high) = dot.error_bar?;
        let (x, from, to) = (x(dot.x), y(low), y(high));
        // A bar that the chart cuts off has no cap there.
        let is_cut = ys.0.last().is_some_and(|(end, _)| high > *end);
        let cap = if is_cut { "" } else { "m-4 0h8" };
        Some(format!("M{x} {from}m-4 0h8m-4 0V{to}{cap}"))
    };
    html! {
        @for (value, label) in &ys.0 {
            line x1=(left) x2=(right) y1=(y(*value)) y2=(y(*value)) {}
            text x=(left - 8.0) y=(y(*value)) dy="4" text-anchor="end" { (label) }
        }
        @for (value, label) in &xs.0 {
            text x=(x(*value)) y=(bottom + 18.0) text-anchor="middle" { (label) }
        }
        text x=((left + right) / 2.0) y=(bottom + 38.0) text-anchor="middle" { (x_title) }
        @for (nth, dots) in series.iter().enumerate() {
            g class={ "s" (nth) } {
                polyline points=(dots.iter().map(point).collect::<String>()) {}
                @for dot in dots {
                    @if let Some(path) = error_bar(dot) { path.error-bar d=(path) {} }
                    @let class = dot.is_hollow.then_some("hollow");
                    circle cx=(x(dot.x)) cy=(y(dot.y)) r="4" class=[class] { title { (dot.tooltip) } }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_are_placed_on_round_axes_and_kept_inside_them() {
        let dot = |x, y| Dot {
            x,
            y,
            error_bar: Some((y - 0.1, y + 0.1)),
            is_hollow: y < 0.0,
            tooltip: "<a>".into(),
        };
        let axes = [Axis::from_zero(9.0, 5.0), Axis::from_zero(0.4, 5.0)];
        let series = [vec![dot(0.0, 0.4), dot(5.0, 0.1), dot(10.0, -1.0)]];
        let svg = plot((170.0, 154.0), "rate", axes, &series).into_string();
        for part in [r#"points="56,10 106,85 156,110 ""#, r#""hollow"><title>&lt;a&gt;"#, ">0.3<"] {
            assert!(svg.contains(part), "{part} is not in {svg}");
        }
        assert!(svg.contains(r#""M106 110m-4 0h8m-4 0V60m-4 0h8""#) && svg.contains(r#"V10""#));
    }
}
