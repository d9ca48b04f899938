//! The standings as text.

use crate::standings::{Capacity, Curve, Table};

const KEY: &str = "Capacity is in req/s at 99% attainment. `<` marks a run that stopped early. \
    Starved runs do not count.\n";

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
        let peers = table.curves.iter().filter(|curve| !curve.is_tailwise());
        for peer in peers.filter(|peer| peer.capacity().failed.is_none()) {
            lines.push(format!("  {} has not failed yet; race it at higher rates", peer.contender));
        }
    }
    lines.join("\n") + "\n\n"
}

fn row(contender: &str, capacity: &str, runs: &str) -> String {
    format!("  {contender:<31} {capacity:<13} {runs}")
}

pub fn capacity(curve: &Curve) -> String {
    match curve.capacity() {
        Capacity { passed: Some(rate), failed: Some(_) } => rate.to_string(),
        Capacity { passed: Some(rate), failed: None } => format!("{rate} or more"),
        Capacity { passed: None, failed: Some(rate) } => format!("under {rate}"),
        Capacity { passed: None, failed: None } => "unknown".into(),
    }
}
