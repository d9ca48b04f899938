//! Attainment against rate as SVG, with a panel for each case.

use crate::contender::Program;
use crate::report;
use crate::standings::{Curve, Table};

const WIDTH: f64 = 1000.0;
const HEADER_HEIGHT: f64 = 64.0;
const PANEL_HEIGHT: f64 = 300.0;
const PLOT_LEFT: f64 = 64.0;
const PLOT_WIDTH: f64 = 520.0;
const PLOT_TOP: f64 = 32.0;
const PLOT_HEIGHT: f64 = 210.0;
/// The race is decided in the last few percent; anything lower sits on the axis.
const FLOOR_PERCENT: f64 = 90.0;
const TARGET_PERCENT: f64 = 99.0;
/// In the order of `Program::ALL`; distinct to colour-blind readers.
const COLOURS: [&str; 6] = ["#000000", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00"];
/// For one program's variants.
const DASHES: [&str; 4] = ["none", "7 3", "2 3", "9 3 2 3"];

pub fn svg(tables: &[Table]) -> String {
    let top = |index: usize| HEADER_HEIGHT + PANEL_HEIGHT * index as f64;
    let height = top(tables.len());
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(PLOT_LEFT, 26.0, r#"font-size="17""#, "Requests inside the SLO, on emulated engines"),
        text(
            PLOT_LEFT,
            46.0,
            "",
            "A hollow point is an upper bound: the run stopped early, or fell below the axis.",
        ),
    ];
    for (index, table) in tables.iter().enumerate() {
        let panel = panel(table).join("\n");
        parts.push(format!("<g transform=\"translate(0 {})\">\n{panel}\n</g>", top(index)));
    }
    parts.join("\n") + "\n</svg>\n"
}

fn panel(table: &Table) -> Vec<String> {
    let rates = table.curves.iter().flat_map(Curve::trusted).map(|run| run.point.rate);
    let axis = RateAxis::reaching(rates.fold(1.0, f64::max));
    let mut parts = vec![text(PLOT_LEFT, 18.0, r#"font-weight="bold""#, &table.title)];
    parts.extend(grid(&axis));
    let legend_x = PLOT_LEFT + PLOT_WIDTH + 24.0;
    parts.push(text(WIDTH - 16.0, PLOT_TOP - 14.0, r#"text-anchor="end""#, "capacity"));
    for (index, curve) in table.curves.iter().enumerate() {
        let colour = colour(curve);
        let variant = table.curves[..index].iter().filter(|it| it.program() == curve.program());
        let dashes = DASHES[variant.count() % DASHES.len()];
        let width = if curve.is_tailwise() { 3.0 } else { 1.6 };
        let pen =
            format!(r#"stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}""#);
        let mut points = Vec::new();
        let mut markers = Vec::new();
        for run in curve.trusted() {
            let attainment = run.score.attainment();
            let (x, y) = (axis.x(run.point.rate), y(attainment));
            let is_bound = run.score.is_bound() || attainment < FLOOR_PERCENT;
            let fill = if is_bound { "white" } else { colour };
            points.push((x, y));
            markers.push(format!(
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.2" fill="{fill}" stroke="{colour}"/>"#
            ));
        }
        parts.push(line(&points, &pen));
        parts.extend(markers);
        let row = PLOT_TOP + 4.0 + 18.0 * index as f64;
        parts.extend([
            line(&[(legend_x, row - 4.0), (legend_x + 26.0, row - 4.0)], &pen),
            text(legend_x + 32.0, row, "", curve.contender),
            text(WIDTH - 16.0, row, r#"text-anchor="end""#, &report::capacity(curve)),
        ]);
    }
    parts
}

fn grid(axis: &RateAxis) -> Vec<String> {
    let (right, bottom) = (PLOT_LEFT + PLOT_WIDTH, PLOT_TOP + PLOT_HEIGHT);
    let (faint, centred) = (r##"stroke="#e2e2e2""##, r#"text-anchor="middle""#);
    let target = r##"stroke="#666" stroke-dasharray="4 4""##;
    let mut parts =
        vec![text(PLOT_LEFT + PLOT_WIDTH / 2.0, bottom + 36.0, centred, "requests a second")];
    for percent in [FLOOR_PERCENT, 92.0, 94.0, 96.0, 98.0, TARGET_PERCENT, 100.0] {
        let pen = if percent == TARGET_PERCENT { target } else { faint };
        let (y, label) = (y(percent), format!("{percent}%"));
        parts.push(line(&[(PLOT_LEFT, y), (right, y)], pen));
        parts.push(text(PLOT_LEFT - 8.0, y + 4.0, r#"text-anchor="end""#, &label));
    }
    for tick in 0..=axis.steps {
        let rate = axis.step * f64::from(tick);
        parts.push(line(&[(axis.x(rate), PLOT_TOP), (axis.x(rate), bottom)], faint));
        parts.push(text(axis.x(rate), bottom + 18.0, centred, &rate.to_string()));
    }
    parts
}

/// From zero, so that distances show ratios.
struct RateAxis {
    step: f64,
    steps: u32,
}

impl RateAxis {
    fn reaching(rate: f64) -> Self {
        let unit = 10f64.powf(rate.log10().floor());
        let step = [0.5, 1.0].into_iter().find(|it| it * unit * 8.0 >= rate).unwrap_or(2.0) * unit;
        Self { step, steps: (rate / step).ceil() as u32 }
    }

    fn x(&self, rate: f64) -> f64 {
        PLOT_LEFT + PLOT_WIDTH * rate / (self.step * f64::from(self.steps))
    }
}

fn y(percent: f64) -> f64 {
    PLOT_TOP + PLOT_HEIGHT * (100.0 - percent.max(FLOOR_PERCENT)) / (100.0 - FLOOR_PERCENT)
}

fn colour(curve: &Curve) -> &'static str {
    let index = Program::ALL.iter().position(|program| program.name() == curve.program());
    index.map_or("gray", |index| COLOURS[index])
}

fn line(points: &[(f64, f64)], pen: &str) -> String {
    let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    format!(r#"<polyline points="{}" fill="none" {pen}/>"#, points.join(" "))
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{words}</text>"#)
}
