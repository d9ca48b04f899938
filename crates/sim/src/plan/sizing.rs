//! Whether a fleet holds some users, and how many of which backend would.

mod measured;
mod page;
mod simulated;

use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;
use tailwise_analysis::Row;

use super::fleet::{Fleet, Member};
use super::{BusyHour, sweep};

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
    /// `None` if it was never seen near its limit.
    most: Option<u32>,
    /// The most requests that it was seen to run at once.
    seen: u32,
    is_simulated: bool,
    nearest: Option<Row>,
}

impl Limit {
    fn of(member: &Member, demand: Demand) -> anyhow::Result<Self> {
        if demand.think_time.is_some() {
            return Ok(simulated::limit(member, demand)?.unwrap_or_default());
        }
        if measured::has_steady_load(member) {
            return measured::limit(member, demand.speed);
        }
        if let Some(limit) = simulated::limit(member, demand)? {
            return Ok(limit);
        }
        // Under random arrivals a level's figures depend on the traffic around it too, so the
        // curve shows a limit only where the slots set it.
        let limit = measured::limit(member, demand.speed)?;
        let slots = member.latest(|record| record.engine_state.slots);
        Ok(Self { most: limit.most.filter(|most| Some(*most) == slots), ..limit })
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
                let is_known = limit.most.is_some() || limit.least >= users;
                (is_known && limit.least > 0).then(|| users.div_ceil(limit.least))
            };
            let slo = member.latest(|record| Some(record.slo)).unwrap_or_default();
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
                settle_with: limit
                    .most
                    .is_none()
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
