//! Curves as SVG, with a panel for each case and a line for each contender.

use maud::{Markup, html};
use tailwise_analysis::present::{Axis, Dot, plot};

use crate::contender::Program;

const WIDTH: f64 = 1000.0;
const HEADER_HEIGHT: f64 = 84.0;
const PANEL_HEIGHT: f64 = 310.0;
const PLOT_SIZE: (f64, f64) = (600.0, 264.0);
const STYLE: &str = "text { font: 12px sans-serif } line { stroke: #e2e2e2 } \
    polyline { fill: none; stroke: currentColor } \
    circle { fill: currentColor; stroke: currentColor; stroke-width: 1; stroke-dasharray: none } \
    .hollow { fill: white } ";
/// In the order of `Program::ALL`; distinct to colour-blind readers.
const COLOURS: [&str; Program::ALL.len()] =
    ["#000000", "#888888", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00"];
/// For one program's variants.
const DASHES: [&str; 4] = ["none", "7 3", "2 3", "9 3 2 3"];

pub struct Panel {
    pub title: String,
    pub x_title: &'static str,
    /// Heads the lines' figures in the legend.
    pub figure_title: &'static str,
    pub axes: [Axis; 2],
    pub lines: Vec<Line>,
}

pub struct Line {
    pub contender: String,
    pub figure: String,
    pub dots: Vec<Dot>,
}

pub fn svg(title: &str, note: &str, extra_style: &str, panels: Vec<Panel>) -> String {
    let top = |index: usize| HEADER_HEIGHT + PANEL_HEIGHT * index as f64;
    let height = top(panels.len());
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height)
            viewBox={ "0 0 " (WIDTH) " " (height) } {
            style { (STYLE) (extra_style) }
            rect width="100%" height="100%" fill="white" {}
            text x="56" y="26" style="font-size: 17px" { (title) }
            text x="56" y="46" { (note) }
            @for (index, panel) in panels.into_iter().enumerate() {
                g id={ "p" (index) } transform={ "translate(0 " (top(index)) ")" } {
                    (draw(index, panel))
                }
            }
        }
    };
    svg.into_string() + "\n"
}

fn draw(index: usize, mut panel: Panel) -> Markup {
    let series: Vec<_> = panel.lines.iter_mut().map(|it| std::mem::take(&mut it.dots)).collect();
    html! {
        text x="56" y="-4" style="font-weight: bold" { (panel.title) }
        text x=(WIDTH - 16.0) y="-4" text-anchor="end" { (panel.figure_title) }
        (plot(PLOT_SIZE, panel.x_title, panel.axes, &series))
        @for (nth, line) in panel.lines.iter().enumerate() {
            style { "#p" (index) " .s" (nth) " { " (line_style(line, &panel.lines[..nth])) " }" }
            g class={ "s" (nth) } transform={ "translate(0 " (14 + 18 * nth) ")" } {
                polyline points="610,-4 636,-4" {}
                text x="642" { (line.contender) }
                text x=(WIDTH - 16.0) text-anchor="end" { (line.figure) }
            }
        }
    }
}

fn line_style(line: &Line, earlier: &[Line]) -> String {
    let program = Program::of(&line.contender);
    let colour = program.map_or("gray", |program| COLOURS[program as usize]);
    let variant = earlier.iter().filter(|other| Program::of(&other.contender) == program).count();
    let dashes = DASHES[variant % DASHES.len()];
    let width = if program == Some(Program::Tailwise) { 3.0 } else { 1.6 };
    format!("color: {colour}; stroke-width: {width}; stroke-dasharray: {dashes}")
}
