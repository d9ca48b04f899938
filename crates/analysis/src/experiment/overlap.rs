//! What else a request's backend did while that request ran.

use foldhash::HashMap;

use super::sample::{Point, Sample};

#[derive(Clone, Copy, Default)]
pub(super) struct Overlap {
    /// The mean number of requests on the backend, with this one.
    pub concurrency: f64,
    /// The uncached prompt tokens of those that were sent after it.
    pub prefill_tokens: f64,
}

/// By [`Point::index`].
pub(super) fn overlaps(sample: &Sample) -> Vec<Overlap> {
    let seconds = |point: &Point| f64::from(point.running_ms) / 1e3;
    let mut by_backend: HashMap<_, Vec<(f64, bool, &Point)>> = HashMap::default();
    for point in sample.all() {
        let events = [(point.ended() - seconds(point), true, point), (point.ended(), false, point)];
        by_backend.entry((point.arm, point.backend)).or_default().extend(events);
    }
    // Each figure is a running total at a request's end, less that at its start.
    let mut overlaps = vec![Overlap::default(); sample.all().count()];
    for mut events in by_backend.into_values() {
        events.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut running, mut last, mut request_seconds, mut prefilled) = (0.0, 0.0, 0.0, 0.0);
        for (time, is_start, point) in events {
            request_seconds += running * (time - last);
            (running, last) = (running + if is_start { 1.0 } else { -1.0 }, time);
            let overlap = &mut overlaps[point.index];
            if is_start {
                prefilled += f64::from(point.uncached_tokens());
                *overlap = Overlap { concurrency: request_seconds, prefill_tokens: prefilled };
            } else {
                let concurrency = (request_seconds - overlap.concurrency) / seconds(point);
                let prefill_tokens = prefilled - overlap.prefill_tokens;
                *overlap = Overlap { concurrency: concurrency.max(1.0), prefill_tokens };
            }
        }
    }
    overlaps
}
