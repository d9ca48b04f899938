//! Charts as SVG, inside a page or as files that stand alone.

use maud::{Markup, PreEscaped, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::plot::{Axis, Dot, plot};
use super::text::printable;
use crate::findings::in_context;
use crate::{Curve, Row};

const SIZE: (f64, f64) = (480.0, 270.0);
/// The height of a line of a file's heading or legend, and the space around them.
const LINE: f64 = 18.0;
/// The last label of an x axis reaches this far past the plot.
const OVERHANG: f64 = 12.0;
/// A file is dark on white, in plain colours, since image editors know no CSS variables.
const FILE_STYLE: &str = "svg text { fill: #555; font-family: system-ui, sans-serif; } \
    svg text.title { fill: #000; font-size: 15px; } svg line { stroke: #ddd; } \
    svg circle.hollow { fill: #fff; }";
pub(super) const STYLE: &str = include_str!("chart.css");

pub struct Chart {
    /// Its file's name, with `.svg`.
    pub file: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    pub x_title: &'static str,
    pub axes: [Axis; 2],
    /// The name of each series.
    pub names: Vec<String>,
    pub series: Vec<Vec<Dot>>,
}

impl Chart {
    /// As many series as there are colours.
    pub const MOST_SERIES: usize = 8;

    /// A whole SVG file, with its title and legend.
    pub fn to_svg(&self) -> String {
        let plot_top = 3.0 * LINE;
        let legend_line = |nth: usize| plot_top + SIZE.1 + LINE * (nth + 1) as f64;
        let width = SIZE.0 + OVERHANG;
        let height = legend_line(self.names.len()) + LINE / 2.0;
        let file = html! {
            svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height)
                viewBox={ "0 0 " (width) " " (height) } role="img" aria-label=(self.title) {
                style { (PreEscaped(STYLE)) (PreEscaped(FILE_STYLE)) }
                rect width="100%" height="100%" fill="white" {}
                text.title x=(LINE) y=(1.3 * LINE) { (self.title) }
                text x=(LINE) y=(2.3 * LINE) { (self.unit) }
                g transform={ "translate(0 " (plot_top) ")" } { (self.plot()) }
                @for (nth, name) in self.names.iter().enumerate() {
                    circle class={ "s" (nth) } cx=(1.3 * LINE) cy=(legend_line(nth) - 4.0) r="4" {}
                    text x=(2.0 * LINE) y=(legend_line(nth)) { (printable(name)) }
                }
                text x=(LINE) y=(legend_line(self.names.len())) { (marks(std::slice::from_ref(self))) }
            }
        };
        file.into_string() + "\n"
    }

    pub(super) fn figure(&self) -> Markup {
        let file = self.to_svg();
        let link = format!("data:image/svg+xml,{}", utf8_percent_encode(&file, NON_ALPHANUMERIC));
        html! {
            figure {
                figcaption {
                    (self.title)
                    small { (self.unit) " · " a download=(self.file) href=(link) { "save" } }
                }
                svg viewBox={ "0 0 " (SIZE.0) " " (SIZE.1) } role="img" aria-label=(self.title) {
                    (self.plot())
                }
            }
        }
    }

    pub(super) fn legend(&self) -> Markup {
        html! {
            p.legend {
                @for (nth, name) in self.names.iter().enumerate() {
                    span { i class={ "s" (nth) } {} (printable(name)) }
                }
            }
        }
    }

    fn plot(&self) -> Markup {
        let dot = |dot: &Dot| Dot { tooltip: printable(&dot.tooltip), ..*dot };
        let series: Vec<_> =
            self.series.iter().map(|dots| dots.iter().map(dot).collect()).collect();
        plot(SIZE, self.x_title, self.axes.clone(), &series)
    }
}

/// What the marks in these charts mean.
pub(super) fn marks(charts: &[Chart]) -> &'static str {
    let dots = || charts.iter().flat_map(|chart| &chart.series).flatten();
    match (dots().any(|dot| dot.is_hollow), dots().any(|dot| dot.error_bar.is_some())) {
        (true, true) => "A hollow point missed the SLO. Bars are 95% intervals.",
        (true, false) => "A hollow point missed the SLO.",
        (false, true) => "Bars are 95% intervals.",
        (false, false) => "",
    }
}

/// A file's name, a title, a unit and the figure.
type Kind = (&'static str, &'static str, &'static str, fn(&Row) -> Option<f64>);

const OF_CURVES: [Kind; 4] = [
    ("throughput.svg", "Total output", "tokens a second; higher is better", |row| {
        row.output_tokens_per_s
    }),
    ("per-user.svg", "Speed for each user", "tokens a second; higher is better", |row| {
        row.per_user_tokens_per_s
    }),
    ("ttft-p99.svg", "Wait for the first token", "P99 in ms; lower is better", |row| {
        row.ttft_ms.p99
    }),
    ("tpot-p99.svg", "Time for each later token", "P99 in ms; lower is better", |row| {
        row.tpot_ms.p99
    }),
];

pub(super) fn of_curves(curves: &[&Curve]) -> Vec<Chart> {
    let points = || curves.iter().flat_map(|curve| curve.sound_points());
    let chart = |(file, title, unit, value): Kind| {
        let highest = points().filter_map(value).reduce(f64::max).filter(|most| *most > 0.0)?;
        let most_at_once = points().map(Row::concurrency).fold(0.0, f64::max);
        let dots = |curve: &&Curve| {
            let dot = |row: &Row| {
                Some(Dot {
                    x: row.concurrency().max(1.0).log2(),
                    y: value(row)?,
                    error_bar: None,
                    is_hollow: row.slo_held == Some(false),
                    tooltip: format!("{}: {}", curve.backend, in_context(row)),
                })
            };
            curve.sound_points().filter_map(dot).collect()
        };
        Some(Chart {
            file,
            title,
            unit,
            x_title: "requests at once",
            axes: [Axis::doubling(most_at_once), Axis::from_zero(highest, 5.0)],
            names: curves.iter().map(|curve| curve.backend.clone()).collect(),
            series: curves.iter().map(dots).collect(),
        })
    };
    OF_CURVES.into_iter().filter_map(chart).collect()
}
