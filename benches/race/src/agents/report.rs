//! The standings as Markdown tables, and as a chart.

use std::collections::BTreeMap;

use tailwise_analysis::present::{Axis, Dot};

use super::standings::{Cell, Curve, Table};
use crate::chart::{self, Line, Panel};

const HEADER: &str = "| Agents | Router | Turns a second | Cache hits | Median TTFT, s \
    | Longest TTFT, s | Inside the SLO | Failed turns | Runs | Timers late at P99, ms |\n\
    |---|---|---|---|---|---|---|---|---|---|\n";
const KEY: &str = "Each figure is the median of the runs, but the longest TTFT, failed turns and \
    lateness are the worst run's. Starved runs do not count.\n";
/// A point is hollow on the chart below this share of turns inside the SLO.
const HOLLOW_BELOW: f64 = 0.9;

pub fn text(tables: &BTreeMap<&str, Table>) -> String {
    let table = |(case, table): (_, &Table)| {
        let mut rows = BTreeMap::new();
        for (contender, curve) in table {
            for (agents, cell) in curve {
                let row = format!("| {agents} | {contender} | {} |\n", figures(cell));
                rows.insert((agents, contender), row);
            }
        }
        format!("{case}\n\n{HEADER}{}\n", rows.into_values().collect::<String>())
    };
    tables.iter().map(table).collect::<String>() + KEY
}

fn figures(cell: &Cell) -> String {
    format!(
        "{:.2} | {:.0}% | {:.1} | {:.0} | {:.0}% | {} | {} | {}",
        throughput(cell),
        100.0 * cell.median(|run| run.cache_hit_share),
        cell.median(|run| run.score.median_ttft_s),
        cell.highest(|run| run.score.longest_ttft_s),
        100.0 * cell.median(|run| run.score.inside_slo_share),
        cell.highest(|run| run.score.failed as f64),
        cell.runs(),
        cell.highest(|run| run.timeliness.engines_late_ms.p99),
    )
}

fn throughput(cell: &Cell) -> f64 {
    cell.median(|run| run.score.turns_per_s)
}

pub fn chart(tables: &BTreeMap<&str, Table>) -> String {
    let note = format!(
        "At a hollow point, under {:.0}% of turns were inside the SLO.",
        100.0 * HOLLOW_BELOW
    );
    let panels = tables.iter().map(|(case, table)| panel(case, table)).collect();
    chart::svg("Turns a second, with agents in a closed loop", &note, "", panels)
}

fn panel(case: &str, table: &Table) -> Panel {
    let lines: Vec<_> = table.iter().map(|(contender, curve)| line(contender, curve)).collect();
    let dots = || lines.iter().flat_map(|line| &line.dots);
    let most_agents = dots().map(|dot| dot.x).fold(1.0, f64::max);
    let most_turns = dots().map(|dot| dot.y).fold(0.1, f64::max);
    let axes = [Axis::from_zero(most_agents, 10.0), Axis::from_zero(most_turns, 8.0)];
    Panel { title: case.into(), x_title: "agents", figure_title: "peak", axes, lines }
}

fn line(contender: &str, curve: &Curve) -> Line {
    let dot = |(&agents, cell): (&u16, &Cell)| Dot {
        x: agents.into(),
        y: throughput(cell),
        error_bar: None,
        is_hollow: cell.median(|run| run.score.inside_slo_share) < HOLLOW_BELOW,
        tooltip: format!("{contender}, {agents} agents: {:.2}", throughput(cell)),
    };
    let peak = curve.values().map(throughput).fold(0.0, f64::max);
    Line {
        contender: contender.into(),
        figure: format!("{peak:.2}"),
        dots: curve.iter().map(dot).collect(),
    }
}
