//! The open loop's standings as text, and as a chart of attainment against rate.

use tailwise_analysis::present::{Axis, Dot};

use crate::chart::{self, Line, Panel};
use crate::results::Outcome;
use crate::standings::{Capacity, Curve, Table};

const KEY: &str = "Capacity is in req/s at 99% attainment. `<` marks a run that stopped early. \
    Starved runs do not count.\n";
/// The race is decided in the last few percent; anything lower sits on the axis.
const PERCENT_TICKS: [f64; 7] = [90.0, 92.0, 94.0, 96.0, 98.0, 99.0, 100.0];
/// The sixth gridline is the target of 99%.
const TARGET_STYLE: &str = "line:nth-of-type(6) { stroke: #666; stroke-dasharray: 4 4 }";

pub fn text(tables: &[Table]) -> String {
    tables.iter().map(table).collect::<String>() + KEY
}

fn table(table: &Table) -> String {
    let mut lines = vec![table.title.clone(), row("contender", "capacity", "attainment by rate")];
    for curve in &table.curves {
        let runs: Vec<_> =
            curve.runs.iter().map(|run| format!("{}: {run}", run.point.rate)).collect();
        lines.push(row(curve.contender, &capacity(curve), &runs.join(", ")));
    }
    if let Some((ratio, best)) = table.ratio() {
        lines
            .push(format!("  tailwise carries {ratio:.2} times the best peer, {}", best.contender));
        let peers = table.curves.iter().filter(|curve| curve.is_peer());
        for peer in peers.filter(|peer| peer.capacity().failed.is_none()) {
            lines.push(format!("  {} has not failed yet; race it at higher rates", peer.contender));
        }
    }
    lines.join("\n") + "\n\n"
}

fn row(contender: &str, capacity: &str, runs: &str) -> String {
    format!("  {contender:<31} {capacity:<13} {runs}")
}

fn capacity(curve: &Curve) -> String {
    match curve.capacity() {
        Capacity { passed: Some(rate), failed: Some(_) } => rate.to_string(),
        Capacity { passed: Some(rate), failed: None } => format!("{rate} or more"),
        Capacity { passed: None, failed: Some(rate) } => format!("under {rate}"),
        Capacity { passed: None, failed: None } => "unknown".into(),
    }
}

pub fn chart(tables: &[Table]) -> String {
    chart::svg(
        "Requests inside the SLO, on emulated engines",
        "A hollow point is an upper bound: the run stopped early, or fell below the axis.",
        TARGET_STYLE,
        tables.iter().map(panel).collect(),
    )
}

fn panel(table: &Table) -> Panel {
    let dot = |run: &Outcome| Dot {
        x: run.point.rate,
        y: run.score.attainment(),
        error_bar: None,
        is_hollow: run.score.is_bound() || run.score.attainment() < PERCENT_TICKS[0],
        tooltip: format!("{}: {run}", run.point.rate),
    };
    let line = |curve: &Curve| Line {
        contender: curve.contender.into(),
        figure: capacity(curve),
        dots: curve.trusted().map(dot).collect(),
    };
    let lines: Vec<_> = table.curves.iter().map(line).collect();
    let highest_rate = lines.iter().flat_map(|it| &it.dots).map(|dot| dot.x).fold(1.0, f64::max);
    let percents = Axis(PERCENT_TICKS.map(|percent| (percent, format!("{percent}%"))).into());
    Panel {
        title: table.title.clone(),
        x_title: "requests a second",
        figure_title: "capacity",
        axes: [Axis::from_zero(highest_rate, 10.0), percents],
        lines,
    }
}
