//! The few tiny requests by which `check` sees what engines do not state.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tailwise_config::{Backend, Config};
use tailwise_diagnosis::Observation;
use tailwise_engines::client::Client;
use tailwise_engines::{Facts, Trial, Turn};
use tokio::time::{Instant, timeout_at};

use crate::fleet::served_models;

/// Requests one after another, which show the speed and the cache.
const ROUNDS: usize = 5;
/// Requests at once, which show whether there is a second slot.
const BURST: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Measured {
    /// The public name.
    pub model: String,
    pub requests: Vec<Observation>,
    /// Why the requests are fewer than planned, or tell less.
    pub limitation: Option<String>,
}

struct Run<'a> {
    trial: Trial<'a>,
    needs_burst: bool,
    has_stopped: bool,
    measured: &'a mut Measured,
}

/// For each of `backends`, of the first of its models that is loaded.
pub(super) async fn measure(config: &Config, backends: &[(&Backend, &Facts)]) -> Vec<Measured> {
    let connect =
        |(backend, _): &(&Backend, _)| Client::new(backend, config.limits.connect_timeout);
    let clients: Vec<_> = backends.iter().map(connect).collect();
    let mut all = vec![Measured::default(); backends.len()];
    // Backends on one host may share its processors, so they take turns.
    let mut by_host: BTreeMap<&str, Vec<Run>> = BTreeMap::new();
    for (((backend, facts), client), measured) in backends.iter().zip(&clients).zip(&mut all) {
        let chosen = served_models::of(config, backend, facts).into_iter().find_map(|served| {
            let trial = Trial::new(client, facts.engine, facts.model(&served.deployment.model)?)?;
            Some((served.public_name, trial))
        });
        let Some((model, trial)) = chosen else {
            measured.limitation = Some("a request could load a model, or cost money".into());
            continue;
        };
        measured.model = model;
        let run = Run { trial, needs_burst: facts.slots.is_none(), has_stopped: false, measured };
        by_host.entry(&backend.url.host).or_default().push(run);
    }
    let deadline = Instant::now() + TIME_LIMIT;
    join_all(by_host.into_values().map(|runs| take_turns(runs, deadline))).await;
    all
}

async fn take_turns(mut runs: Vec<Run<'_>>, deadline: Instant) {
    for _ in 0..ROUNDS {
        for run in runs.iter_mut().filter(|run| !run.has_stopped) {
            let cause = match timeout_at(deadline, run.round()).await {
                Ok(Ok(())) => continue,
                Ok(Err(cause)) => cause,
                Err(_) => format!("measuring stops after {TIME_LIMIT:?}"),
            };
            (run.has_stopped, run.measured.limitation) = (true, Some(cause));
        }
    }
}

impl Run<'_> {
    /// An error says why the backend is to be sent no more.
    async fn round(&mut self) -> Result<(), String> {
        let Measured { requests, limitation, .. } = self.measured;
        match self.trial.run_alone().await.map_err(|error| error.to_string())? {
            Turn::Alone(request) => {
                requests.push(request);
                if std::mem::take(&mut self.needs_burst) {
                    let burst = try_join_all((0..BURST).map(|_| self.trial.run())).await;
                    requests.extend(burst.map_err(|error| error.to_string())?);
                }
            }
            // Other clients' requests slow a backend and fill its slots, through no fault of its own.
            Turn::PerhapsShared(request) => {
                requests.push(Observation { stream: None, ..request });
                *limitation = Some("it may not have been idle, so its times are left out".into());
            }
            Turn::Busy => return Err("it was not idle".into()),
            Turn::Unloaded => return Err("its model is no longer loaded".into()),
        }
        Ok(())
    }
}
