//! Attainment against rate as SVG, with a panel for each case.

use maud::{Markup, html};
use tailwise_analysis::present::{Axis, Dot, plot};

use crate::contender::Program;
use crate::report;
use crate::results::Outcome;
use crate::standings::{Curve, Table};

const WIDTH: f64 = 1000.0;
const HEADER_HEIGHT: f64 = 84.0;
const PANEL_HEIGHT: f64 = 310.0;
const PLOT_SIZE: (f64, f64) = (600.0, 264.0);
/// The race is decided in the last few percent; anything lower sits on the axis.
const PERCENT_TICKS: [f64; 7] = [90.0, 92.0, 94.0, 96.0, 98.0, 99.0, 100.0];
/// The sixth gridline is the target of 99%.
const STYLE: &str = "text { font: 12px sans-serif } line { stroke: #e2e2e2 } \
    line:nth-of-type(6) { stroke: #666; stroke-dasharray: 4 4 } \
    polyline { fill: none; stroke: currentColor } \
    circle { fill: currentColor; stroke: currentColor; stroke-width: 1; stroke-dasharray: none } \
    .hollow { fill: white }";
/// In the order of `Program::ALL`; distinct to colour-blind readers.
const COLOURS: [&str; 6] = ["#000000", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00"];
/// For one program's variants.
const DASHES: [&str; 4] = ["none", "7 3", "2 3", "9 3 2 3"];

pub fn svg(tables: &[Table]) -> String {
    let top = |index: usize| HEADER_HEIGHT + PANEL_HEIGHT * index as f64;
    let height = top(tables.len());
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height)
            viewBox={ "0 0 " (WIDTH) " " (height) } {
            style { (STYLE) }
            rect width="100%" height="100%" fill="white" {}
            text x="56" y="26" style="font-size: 17px" {
                "Requests inside the SLO, on emulated engines"
            }
            text x="56" y="46" {
                "A hollow point is an upper bound: the run stopped early, or fell below the axis."
            }
            @for (index, table) in tables.iter().enumerate() {
                g id={ "p" (index) } transform={ "translate(0 " (top(index)) ")" } {
                    (panel(index, table))
                }
            }
        }
    };
    svg.into_string() + "\n"
}

fn panel(index: usize, table: &Table) -> Markup {
    let dot = |run: &Outcome| Dot {
        x: run.point.rate,
        y: run.score.attainment(),
        is_hollow: run.score.is_bound() || run.score.attainment() < PERCENT_TICKS[0],
        tooltip: format!("{}: {run}", run.point.rate),
    };
    let series: Vec<Vec<_>> =
        table.curves.iter().map(|curve| curve.trusted().map(dot).collect()).collect();
    let highest_rate = series.iter().flatten().map(|dot| dot.x).fold(1.0, f64::max);
    let percents = Axis(PERCENT_TICKS.map(|percent| (percent, format!("{percent}%"))).into());
    let axes = [Axis::from_zero(highest_rate, 10.0), percents];
    html! {
        text x="56" y="-4" style="font-weight: bold" { (table.title) }
        text x=(WIDTH - 16.0) y="-4" text-anchor="end" { "capacity" }
        (plot(PLOT_SIZE, "requests a second", axes, &series))
        @for (nth, curve) in table.curves.iter().enumerate() {
            style { "#p" (index) " .s" (nth) " { " (line_style(curve, &table.curves[..nth])) " }" }
            g class={ "s" (nth) } transform={ "translate(0 " (14 + 18 * nth) ")" } {
                polyline points="610,-4 636,-4" {}
                text x="642" { (curve.contender) }
                text x=(WIDTH - 16.0) text-anchor="end" { (report::capacity(curve)) }
            }
        }
    }
}

fn line_style(curve: &Curve, earlier: &[Curve]) -> String {
    let program = Program::ALL.iter().position(|program| program.name() == curve.program());
    let colour = program.map_or("gray", |index| COLOURS[index]);
    let variant = earlier.iter().filter(|other| other.program() == curve.program()).count();
    let dashes = DASHES[variant % DASHES.len()];
    let width = if curve.is_tailwise() { 3.0 } else { 1.6 };
    format!("color: {colour}; stroke-width: {width}; stroke-dasharray: {dashes}")
}
