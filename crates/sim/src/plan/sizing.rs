//! Whether a fleet holds some users, and how many of which backend would.

mod benchmarked;
mod measured;
mod page;
mod simulated;

use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;
use tailwise_analysis::Row;

use super::fleet::{Fleet, Member};
use super::{BusyHour, SUPPORTED_SHARE, sweep};

/// A limit is known if it lies between levels no further apart than those of a default sweep.
const WIDEST_STEP: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub users: u32,
    /// Tokens a second, with the wait for the first. Zero asks only for the SLO.
    pub speed: f64,
    /// With it the users are people, who pause between requests. Without, each always has one.
    pub think_time: Option<Duration>,
    /// Where the number of people came from, if from the journal.
    pub busy_hour: Option<BusyHour>,
}

#[derive(Serialize)]
pub struct Sizing {
    pub users: u32,
    per_user_tokens_per_s: f64,
    /// Only for users who never pause.
    needed_tokens_per_s: Option<f64>,
    think_time_s: Option<f64>,
    busy_hour: Option<BusyHour>,
    /// `None` if the measurements do not tell.
    pub holds: Option<bool>,
    /// The sums over the backends.
    pub fleet_users: u32,
    pub fleet_users_at_most: Option<u32>,
    pub backends: Vec<Backend>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Backend {
    pub name: String,
    /// It holds these.
    pub users: u32,
    /// Its limit was not seen, so it may hold many more.
    pub at_least: bool,
    /// Its limit lies between two measured levels, so it may hold up to these.
    pub users_at_most: Option<u32>,
    /// How many of it hold all the users. `None` if none would, or if that cannot be told.
    pub alone: Option<u32>,
    /// How many more of it make up what the fleet lacks.
    pub to_add: Option<u32>,
    /// The fewest requests at once with which it was measured to fail.
    pub failed_at: Option<u32>,
    /// The benchmark that would show its limit.
    pub settle_with: Option<String>,
    /// Its figures are those of a fitted engine.
    simulated: bool,
    /// Its figures nearest to `users`.
    nearest: Option<Row>,
}

/// How many users one backend holds.
#[derive(Default)]
struct Limit {
    least: u32,
    /// `None` if it was never seen past its limit.
    most: Option<u32>,
    /// The most requests that it was seen to run at once.
    seen: u32,
    failure: Option<Failure>,
    is_simulated: bool,
    nearest: Option<Row>,
}

/// The lowest level at which a backend was measured to miss the speed or the SLO.
#[derive(Clone, Copy)]
struct Failure {
    concurrency: u32,
    /// The mean, in seconds. `None` if no reply ended well.
    reply_time: Option<f64>,
}

impl Failure {
    fn of(concurrency: u32, figures: &Row) -> Self {
        let reply_time = figures.e2e_ms.mean.filter(|ms| *ms > 0.0).map(|ms| ms / 1e3);
        Self { concurrency, reply_time }
    }

    /// How many users keep that many requests in flight, by Little's law.
    fn users(self, think_time: Option<Duration>) -> u32 {
        let thinking = think_time.zip(self.reply_time);
        let idle = thinking.map_or(0.0, |(think, reply)| think.as_secs_f64() / reply);
        (f64::from(self.concurrency) * (1.0 + idle)) as u32
    }
}

impl Limit {
    fn of(member: &Member, demand: Demand) -> anyhow::Result<Self> {
        let (measured, is_steady) = match benchmarked::limit(member, demand.speed)? {
            Some(limit) => (limit, true),
            None => {
                let is_steady = !member.is_benchmarked && measured::has_steady_load(member);
                (measured::limit(member, demand.speed)?, is_steady)
            }
        };
        if is_steady && demand.think_time.is_none() {
            return Ok(measured);
        }
        let simulated = simulated::limit(member, demand)?;
        if let Some(limit) = simulated.and_then(|limit| limit.below(measured.failure, demand)) {
            return Ok(limit);
        }
        // People never have more requests in flight than there are of them.
        if demand.think_time.is_some() {
            return Ok(Self { most: None, ..measured });
        }
        // Under random arrivals a level's figures depend on the traffic around it too, so the
        // curve shows a limit only where the slots set it.
        let slots = member.latest(|record| record.engine_state.slots);
        Ok(Self { most: measured.most.filter(|most| Some(*most) == slots), ..measured })
    }

    /// Keeps a simulated limit under a load that was measured to fail. `None` if it is so far over
    /// that the fitted engine is unlike the real one.
    fn below(self, failure: Option<Failure>, demand: Demand) -> Option<Self> {
        let ceiling = failure.map_or(u32::MAX, |it| it.users(demand.think_time).saturating_sub(1));
        (f64::from(ceiling) >= SUPPORTED_SHARE * f64::from(self.least)).then(|| Self {
            least: self.least.min(ceiling),
            most: self.most.map(|most| most.min(ceiling)),
            failure,
            ..self
        })
    }

    fn is_known(&self) -> bool {
        self.most.is_some_and(|most| most <= WIDEST_STEP.saturating_mul(self.least))
    }
}

impl Sizing {
    pub fn new(demand: Demand, fleet: Fleet) -> anyhow::Result<Self> {
        let Demand { users, speed, think_time, busy_hour } = demand;
        let Fleet { mut members, doubtful, notes } = fleet;
        members.iter_mut().for_each(keep_latest_settings);
        ensure!(!members.is_empty(), "no backend has been measured; widen the period");
        let limit = |member| Limit::of(member, demand);
        let limits: Vec<_> = members.iter().map(limit).collect::<anyhow::Result<_>>()?;
        let fleet_users = limits.iter().map(|limit| limit.least).fold(0, u32::saturating_add);
        let most =
            limits.iter().try_fold(0, |sum: u32, limit| Some(sum.saturating_add(limit.most?)));
        let fleet_users_at_most = most.filter(|_| doubtful.is_empty());
        let holds = match fleet_users_at_most {
            _ if fleet_users >= users => Some(true),
            most => most.filter(|most| *most < users).map(|_| false),
        };
        let backend = |(member, limit): (&Member, Limit)| {
            // Without a limit, only that one is enough can be told.
            let needed = |users: u32| {
                let is_known = limit.is_known() || limit.least >= users;
                (is_known && limit.least > 0).then(|| users.div_ceil(limit.least))
            };
            let slo = member.slo();
            Backend {
                name: member.name.to_string(),
                users: limit.least,
                at_least: limit.most.is_none(),
                users_at_most: limit.most,
                alone: needed(users),
                to_add: match holds {
                    Some(true) => Some(0),
                    Some(false) => needed(users - fleet_users),
                    None => None,
                },
                failed_at: limit.failure.map(|failure| failure.concurrency),
                settle_with: (!limit.is_known())
                    .then(|| sweep::command(&member.name, &member.records, slo, limit.seen)),
                simulated: limit.is_simulated,
                nearest: limit.nearest,
            }
        };
        Ok(Self {
            users,
            per_user_tokens_per_s: speed,
            needed_tokens_per_s: think_time.is_none().then(|| f64::from(users) * speed),
            think_time_s: think_time.map(|time| time.as_secs_f64()),
            busy_hour,
            holds,
            fleet_users,
            fleet_users_at_most,
            backends: members.iter().zip(limits).map(backend).collect(),
            notes,
        })
    }
}

/// What it did with another number of slots says nothing of its limit now.
fn keep_latest_settings(member: &mut Member) {
    let slots = member.latest(|record| record.engine_state.slots);
    member.records.retain(|record| record.engine_state.slots.or(slots) == slots);
}
