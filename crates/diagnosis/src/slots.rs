//! Whether a backend runs one request at a time.

use crate::subject::Occupancy;
use crate::{Fault, Found, Subject};

/// Two replies ran side by side if they shared this much of the shorter one. Less may be the
/// jitter of reading two sockets.
const OVERLAP: f64 = 0.25;
/// An engine with a free slot takes a request on within this many decode steps, and then reads at
/// least this many of its prompt's tokens in each step.
const STEPS_TO_START: f64 = 8.0;
const PREFILL_TOKENS_PER_STEP: f64 = 256.0;
const LEAST_SERIAL_PAIRS: usize = 3;
/// With two slots, every other pair overlaps.
const SERIAL_PAIRS_PER_OVERLAP: usize = 4;
const SERIAL_PAIRS_PER_OTHER: usize = 3;
const LEAST_WAITERS: usize = 10;

/// Of the streams that began one after another, those pairs that show how many slots there are.
#[derive(Default)]
struct Pairs {
    overlapping: usize,
    /// They shared a little time, by jitter or because prompts stalled both for the rest of it.
    unclear: usize,
    /// The second could have begun, and did so only when the first had ended.
    serial: usize,
}

impl Subject {
    /// Whether it was seen to write replies side by side. `None` if its requests do not tell.
    pub fn runs_side_by_side(&self) -> Option<bool> {
        Pairs::of(self).run_side_by_side()
    }
}

pub(crate) fn one_slot(subject: &Subject) -> Found {
    let pairs = Pairs::of(subject);
    let evidence = match (subject.state.slots, pairs.run_side_by_side()) {
        (Some(1), _) => "Its slots are set to 1.".into(),
        (slots, Some(false)) => format!(
            "In {} of {} pairs of requests that it had at once, one reply began only when the \
             other had ended{}.",
            pairs.serial,
            pairs.serial + pairs.overlapping + pairs.unclear,
            slots
                .map(|slots| format!(", although its slots are set to {slots}"))
                .unwrap_or_default()
        ),
        (None, None) => held_to_one(subject)?,
        (Some(_), _) | (_, Some(true)) => return None,
    };
    Some((Fault::OneSlot, evidence))
}

impl Pairs {
    fn of(subject: &Subject) -> Self {
        let mut streams: Vec<_> = subject.streams().collect();
        streams.sort_unstable_by(|a, b| a.1.first_token.total_cmp(&b.1.first_token));
        // No request can begin sooner, so this much of a wait is the network's and the engine's.
        let ttfts = streams.iter().map(|(request, stream)| stream.first_token - request.sent);
        let least_ttft = ttfts.fold(f64::INFINITY, f64::min);
        let mut pairs = Self::default();
        for ((_, first), (request, second)) in streams.iter().zip(streams.iter().skip(1)) {
            let shared = first.last_token.min(second.last_token) - second.first_token;
            let waited = first.last_token - first.first_token.max(request.sent + least_ttft);
            let steps = STEPS_TO_START + f64::from(request.prompt_tokens) / PREFILL_TOKENS_PER_STEP;
            if shared > OVERLAP * first.span().min(second.span()) {
                pairs.overlapping += 1;
            } else if shared > 0.0 {
                pairs.unclear += 1;
            } else if waited > steps * first.tpot() {
                pairs.serial += 1;
            }
        }
        pairs
    }

    fn run_side_by_side(&self) -> Option<bool> {
        if self.overlapping * SERIAL_PAIRS_PER_OVERLAP > self.serial {
            Some(true)
        } else {
            let others = self.overlapping + self.unclear;
            (self.serial >= LEAST_SERIAL_PAIRS.max(others * SERIAL_PAIRS_PER_OTHER))
                .then_some(false)
        }
    }
}

/// Once the gateway has learnt that a backend has one slot, it sends it one request, and the rest
/// wait at the gateway.
fn held_to_one(subject: &Subject) -> Option<String> {
    let (requests, all) = (&subject.requests, subject.requests.len());
    let waiters = requests.iter().filter(|it| it.queued > (it.ended - it.sent) / 2.0).count();
    if waiters < LEAST_WAITERS.max(all / 5) {
        return None;
    }
    let occupancy = Occupancy::of(requests.iter());
    let levels = requests.iter().map(|it| occupancy.level(it.sent, it.ended).max(it.concurrency));
    let alone = levels.filter(|level| *level == 1).count();
    (alone * 10 >= all * 9).then(|| {
        format!(
            "{alone} of its last {all} requests ran alone, although {waiters} had waited at the \
             gateway for over half as long as they then ran."
        )
    })
}
