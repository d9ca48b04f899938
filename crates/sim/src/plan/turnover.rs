//! Which of a journal's backends make one fleet. It also has those that have since left.

use std::time::Duration;

use tailwise_analysis::Curve;

/// A backend with fewer requests has not been there long enough to show who else is.
const LEAST_REQUESTS: u64 = 20;

/// Removes the discovered members that have left, and returns notes on those and on any doubt.
pub fn keep_present(curves: &mut Vec<Curve>) -> Vec<String> {
    let has_left = |curve: &Curve| {
        let members = || curves.iter().filter(|it| entry(it) == entry(curve));
        let now = members().map(|it| period(it).1).max().unwrap_or_default();
        let newest = last_start(members()).filter(|_| entry(curve).is_some());
        newest.is_some_and(|joined| period(curve).1 < joined + now.saturating_sub(joined) / 2)
    };
    let gone = names(curves.iter().filter(|it| has_left(it)));
    curves.retain(|it| !gone.contains(&it.backend));
    let newest = last_start(curves.iter()).unwrap_or_default();
    let doubtful = names(curves.iter().filter(|it| period(it).1 < newest));
    let notes = [
        (gone, "Left out, as members that have fallen silent"),
        (doubtful, "Counted, though silent since before another began; --since leaves them out"),
    ];
    let note = |(names, what): (Vec<String>, &str)| {
        (!names.is_empty()).then(|| format!("{what}: {}.", names.join(", ")))
    };
    notes.into_iter().filter_map(note).collect()
}

/// A discovered member is named `ENTRY/HOST:PORT`.
fn entry(curve: &Curve) -> Option<&str> {
    let (entry, address) = curve.backend.split_once('/')?;
    address.contains([':', '.']).then_some(entry)
}

fn period(curve: &Curve) -> (Duration, Duration) {
    curve.total.window.unwrap_or_default()
}

fn last_start<'a>(curves: impl Iterator<Item = &'a Curve>) -> Option<Duration> {
    curves.filter(|it| it.total.requests >= LEAST_REQUESTS).map(|it| period(it).0).max()
}

fn names<'a>(curves: impl Iterator<Item = &'a Curve>) -> Vec<String> {
    curves.map(|it| it.backend.clone()).collect()
}
