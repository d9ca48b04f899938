//! How people use a model, from its journal: how long they think, and their busy hour.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use tailwise_core::{Outcome, Record};
use tailwise_workload::Recording;

/// After a longer pause a person has left and come back, as web analytics counts visits.
const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 60);
/// The mean of so many pauses is within about a fifth of the truth.
const LEAST_PAUSES: u32 = 100;
const LEAST_REQUESTS: u64 = 50;
/// Past this, new conversations are not followed until old ones have lapsed.
const MAX_CONVERSATIONS: usize = 1 << 20;
const MINUTES_AN_HOUR: u64 = 60;

/// Takes one journal's records in the order of writing, or several journals' for the busy hour.
#[derive(Default)]
pub struct Usage {
    /// By the minute since 1970.
    minutes: BTreeMap<u64, Minute>,
    /// When each conversation's latest reply ended.
    ends: HashMap<u64, SystemTime>,
    pauses: u32,
    paused: Duration,
}

struct Minute {
    requests: u64,
    /// From arrival to the end, summed.
    seconds: f64,
    first: SystemTime,
    last: SystemTime,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct BusyHour {
    #[serde(skip)]
    pub start: SystemTime,
    /// Less than an hour only if the whole journal is.
    pub seconds: f64,
    pub requests: u64,
    mean_e2e_s: f64,
}

impl Usage {
    pub fn add(&mut self, record: &Record) {
        if record.batch || !Recording::wants(record) {
            return;
        }
        let at = record.arrived_at;
        let number = at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / 60;
        if !self.minutes.contains_key(&number) {
            self.ends.retain(|_, end| at.duration_since(*end).unwrap_or_default() <= LONGEST_PAUSE);
        }
        let minute = self.minutes.entry(number).or_insert(Minute {
            requests: 0,
            seconds: 0.0,
            first: at,
            last: at,
        });
        minute.requests += 1;
        minute.seconds += record.e2e.as_secs_f64();
        (minute.first, minute.last) = (minute.first.min(at), minute.last.max(at));

        let Some(conversation) = record.conversation else { return };
        let pause = self.ends.remove(&conversation).and_then(|end| at.duration_since(end).ok());
        if let Some(pause) = pause.filter(|pause| *pause <= LONGEST_PAUSE) {
            self.pauses += 1;
            self.paused += pause;
        }
        // What follows a failure is a retry, which takes no thought.
        if record.outcome == Outcome::Ok && self.ends.len() < MAX_CONVERSATIONS {
            self.ends.extend(at.checked_add(record.e2e).map(|end| (conversation, end)));
        }
    }

    /// The mean time from a reply to its conversation's next request, if there were enough.
    pub fn think_time(&self) -> Option<Duration> {
        (self.pauses >= LEAST_PAUSES).then(|| self.paused / self.pauses)
    }

    /// The sixty minutes with the most requests, if there were enough.
    pub fn busy_hour(&self) -> Option<BusyHour> {
        let hour_from = |start: u64| {
            self.minutes.range(start..start + MINUTES_AN_HOUR).map(|(_, minute)| minute)
        };
        let requests = |start: u64| hour_from(start).map(|minute| minute.requests).sum::<u64>();
        let start = self.minutes.keys().copied().max_by_key(|start| requests(*start))?;
        let (first, last) =
            (self.minutes.values().next()?.first, self.minutes.values().next_back()?.last);
        let seconds = last.duration_since(first).ok()?.as_secs_f64().min(3600.0);
        let requests = requests(start);
        (requests >= LEAST_REQUESTS && seconds > 0.0).then(|| BusyHour {
            start: self.minutes[&start].first,
            seconds,
            requests,
            mean_e2e_s: hour_from(start).map(|minute| minute.seconds).sum::<f64>()
                / requests as f64,
        })
    }
}

impl BusyHour {
    /// How many people who each wait for a reply and then think send that much, by Little's law.
    pub fn people(&self, think_time: Duration) -> f64 {
        self.requests as f64 / self.seconds * (self.mean_e2e_s + think_time.as_secs_f64())
    }
}
