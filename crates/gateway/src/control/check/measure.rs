//! The few tiny requests by which `check` sees what engines do not state.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tailwise_config::{Backend, Config};
use tailwise_diagnosis::Observation;
use tailwise_engines::client::Client;
use tailwise_engines::{Facts, ProbeError, Trial};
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
    has_failed: bool,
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
        let run = Run { trial, needs_burst: facts.slots.is_none(), has_failed: false, measured };
        by_host.entry(&backend.url.host).or_default().push(run);
    }
    let deadline = Instant::now() + TIME_LIMIT;
    join_all(by_host.into_values().map(|runs| take_turns(runs, deadline))).await;
    all
}

async fn take_turns(mut runs: Vec<Run<'_>>, deadline: Instant) {
    for _ in 0..ROUNDS {
        for run in runs.iter_mut().filter(|run| !run.has_failed) {
            let cause = match timeout_at(deadline, run.round()).await {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("measuring stops after {TIME_LIMIT:?}"),
            };
            (run.has_failed, run.measured.limitation) = (true, Some(cause));
        }
    }
}

impl Run<'_> {
    async fn round(&mut self) -> Result<(), ProbeError> {
        let (request, was_idle) = self.trial.run_alone().await?;
        // Other clients' requests slow a backend and fill its slots, through no fault of its own.
        self.measured
            .requests
            .push(Observation { stream: request.stream.filter(|_| was_idle), ..request });
        if !was_idle {
            self.measured.limitation = Some("it was not idle, so its times are left out".into());
        } else if std::mem::take(&mut self.needs_burst) {
            self.measured
                .requests
                .extend(try_join_all((0..BURST).map(|_| self.trial.run())).await?);
        }
        Ok(())
    }
}
