//! Turns changes of state into events. It compares, so it also sees what another replica has done.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Gateway;
use super::status::State;
use crate::observe::{Events, Kind};
use crate::snapshot::Backend;

const PERIOD: Duration = Duration::from_millis(250);
/// A slowdown is over after so long at the usual speed. A backend that wavers would otherwise push
/// every other event off the timeline.
const STEADY: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Seen {
    /// By the backend's identity.
    backends: HashMap<u64, SeenBackend>,
    /// Each experiment's epoch and stopped arms.
    experiments: BTreeMap<Arc<str>, (u32, BTreeSet<String>)>,
}

struct SeenBackend {
    name: Arc<str>,
    state: State,
    speed: SeenSpeed,
}

#[derive(Default)]
struct SeenSpeed {
    /// Until the end of the slowdown has been told.
    last_slowed: Option<Instant>,
}

pub(super) async fn keep_watching(gateway: Arc<Gateway>) {
    let (telemetry, mut seen) = (&gateway.proxy.telemetry, Seen::default());
    let started = format!("The gateway started, in version {}.", env!("CARGO_PKG_VERSION"));
    telemetry.events.add(Kind::Started, None, started);
    let mut is_first = true;
    loop {
        telemetry.judge_slo(&gateway.proxy.fleet.router);
        seen.compare_backends(&gateway, std::mem::take(&mut is_first));
        seen.compare_experiments(&gateway);
        tokio::time::sleep(PERIOD).await;
    }
}

impl Seen {
    /// That a backend is up from the start is no event.
    fn compare_backends(&mut self, gateway: &Gateway, is_first: bool) {
        let (events, mut gone) =
            (&gateway.proxy.telemetry.events, std::mem::take(&mut self.backends));
        for backend in gateway.proxy.fleet.snapshot().backends() {
            let state = State::of(backend, gateway.status().status_of(backend));
            backend.server.condition.since(state as u8);
            let before = gone.remove(&backend.identity);
            if before.is_none() && state == State::Down && state.cause(backend).is_none() {
                // Its first probe is still under way.
                continue;
            }
            let was = before.as_ref().map(|before| before.state).or(is_first.then_some(State::Up));
            if was != Some(state) {
                tell_of_state(events, backend, was, state);
            }
            let learnt = gateway.proxy.fleet.router.status().learnt(backend.id);
            let slowdown = learnt.iter().find(|learnt| learnt.slowed).map(|learnt| learnt.slowdown);
            let mut speed = before.map(|before| before.speed).unwrap_or_default();
            let name = backend.name.clone();
            if let Some((kind, text)) = speed.compare(slowdown, Instant::now()) {
                events.add(kind, Some(&name), format!("{name} {text}."));
            }
            self.backends.insert(backend.identity, SeenBackend { name, state, speed });
        }
        for SeenBackend { name, .. } in gone.into_values() {
            events.add(Kind::Removed, Some(&name), format!("{name} was removed."));
        }
    }

    fn compare_experiments(&mut self, gateway: &Gateway) {
        let (events, earlier) =
            (&gateway.proxy.telemetry.events, std::mem::take(&mut self.experiments));
        for (spec, log) in gateway.experiments().in_force() {
            let (name, epoch) = (&spec.name, log.epochs.last().map_or(0, |epoch| epoch.number));
            let stopped: BTreeSet<_> = log.stopped.keys().cloned().collect();
            match earlier.get(name) {
                Some((_, before)) if *before != stopped => {
                    for (arm, stop) in log.stopped.iter().filter(|(arm, _)| !before.contains(*arm))
                    {
                        let text = format!("The arm {arm} of {name} was stopped: {}.", stop.reason);
                        events.add(Kind::ArmStopped, None, text);
                    }
                    for arm in before.difference(&stopped) {
                        events.add(
                            Kind::ArmResumed,
                            None,
                            format!("The arm {arm} of {name} was resumed."),
                        );
                    }
                }
                Some((before, _)) if *before != epoch && *before > 0 => {
                    events.add(
                        Kind::NewEpoch,
                        None,
                        format!("The experiment {name} began epoch {epoch}."),
                    );
                }
                _ => {}
            }
            self.experiments.insert(name.clone(), (epoch, stopped));
        }
    }
}

impl SeenSpeed {
    fn compare(&mut self, slowdown: Option<f64>, now: Instant) -> Option<(Kind, String)> {
        if let Some(factor) = slowdown {
            let is_new = self.last_slowed.replace(now).is_none();
            return is_new
                .then(|| (Kind::Slowed, format!("is {factor:.1} times as slow as usual")));
        }
        self.last_slowed.take_if(|last| now - *last >= STEADY)?;
        Some((Kind::UsualSpeed, format!("has been at its usual speed for {} s", STEADY.as_secs())))
    }
}

fn tell_of_state(events: &Events, backend: &Backend, was: Option<State>, state: State) {
    let cause = state.cause(backend).unwrap_or_default();
    let (kind, text) = match (was, state) {
        (Some(State::WarmingUp), State::Up) | (Some(State::Up), State::WarmingUp) => return,
        (_, State::Leaving) => return,
        (_, State::Down) => (Kind::Down, format!("is down: {cause}")),
        (_, State::Ejected) => (Kind::Ejected, format!("was ejected: {cause}")),
        (_, State::Draining) => (Kind::Drained, "is draining".into()),
        (_, State::Drained) => (Kind::Drained, "is drained".into()),
        (Some(State::Draining | State::Drained), _) => (Kind::Up, "was resumed".into()),
        (Some(_), _) => (Kind::Up, "is up again".into()),
        (None, _) => (Kind::Up, "is up".into()),
    };
    events.add(kind, Some(&backend.name), format!("{} {text}.", backend.name));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_speed_that_wavers_is_one_slowdown() {
        let (mut speed, start) = (SeenSpeed::default(), Instant::now());
        let mut told = |second| {
            let slowdown = (second < 100 && second % 10 == 5).then_some(2.0);
            speed.compare(slowdown, start + Duration::from_secs(second)).is_some()
        };
        assert_eq!((0..200).filter(|second| told(*second)).collect::<Vec<_>>(), [5, 125]);
    }
}
