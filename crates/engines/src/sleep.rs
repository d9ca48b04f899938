//! vLLM's sleep mode. A sleeping server passes `/health`, takes requests, and answers none.
//!
//! Its metrics decide whether it sleeps. `/is_sleeping` gives no level, and is also true while the
//! server is paused or still falling asleep, when it must be left alone.

use bytes::Bytes;

use crate::fetch::optional;
use crate::prometheus::Metrics;
use crate::{Facts, Fetch, ProbeError};

/// How much of the sleep mode a server has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// It lacks `VLLM_SERVER_DEV_MODE=1`, or a proxy hides the routes.
    NoRoutes,
    /// Without `--enable-sleep-mode` it can pause, but frees no memory.
    PauseOnly,
    Full,
}

const STATE: &str = "vllm:engine_sleep_state";

/// `None` if it does not say.
fn is_asleep(metrics: &Metrics) -> Result<Option<bool>, ProbeError> {
    // Waking it would succeed, and it would then answer from empty weights.
    if metrics.highest_with(STATE, "sleep_state=\"discard_all\"") == Some(1.0) {
        let cause = "it has discarded its weights (level 2); reload them, or restart it";
        return Err(ProbeError::CannotWake(cause.into()));
    }
    Ok(metrics.highest_with(STATE, "sleep_state=\"awake\"").map(|awake| awake == 0.0))
}

/// Marks a sleeper's models as unloaded, and fails if it could not be woken.
pub(crate) async fn describe(
    facts: &mut Facts,
    metrics: &Metrics,
    server: &impl Fetch,
    older: Option<&Facts>,
) -> Result<(), ProbeError> {
    facts.sleep_support = older.and_then(|older| older.sleep_support);
    let Some(is_asleep) = is_asleep(metrics)? else { return Ok(()) };
    if facts.sleep_support.is_none() {
        // The routes are asked for until there is an answer, and then once in a server's life.
        facts.sleep_support = read_support(server).await;
    }
    if is_asleep && facts.sleep_support == Some(Support::NoRoutes) {
        let cause = "its sleep routes are missing; let the gateway reach /is_sleeping and /wake_up";
        return Err(ProbeError::CannotWake(cause.into()));
    }
    facts.models.iter_mut().for_each(|model| model.unloaded = is_asleep);
    Ok(())
}

async fn read_support(server: &impl Fetch) -> Option<Support> {
    let page = server.fetch("/is_sleeping", None).await.ok().filter(|page| page.status < 500)?;
    if !page.json()["is_sleeping"].is_boolean() {
        return Some(Support::NoRoutes);
    }
    let info = optional(server, "/server_info?config_format=json").await;
    let frees_nothing = info["vllm_config"]["model_config"]["enable_sleep_mode"] == false;
    Some(if frees_nothing { Support::PauseOnly } else { Support::Full })
}

/// A cheap question, to ask before [`wake`].
pub async fn may_be_asleep(server: &impl Fetch) -> bool {
    optional(server, "/is_sleeping").await["is_sleeping"] == true
}

/// Wakes the server if it sleeps, and returns whether it did.
pub async fn wake(server: &impl Fetch) -> Result<bool, ProbeError> {
    if is_asleep(&Metrics::fetch(server, "/metrics").await?)? != Some(true) {
        return Ok(false);
    }
    wake_up(server).await.map(|()| true).map_err(|error| ProbeError::CannotWake(error.to_string()))
}

async fn wake_up(server: &impl Fetch) -> Result<(), ProbeError> {
    let page = server.fetch("/wake_up", Some(Bytes::new())).await?;
    match page.status {
        200 if page.json()["status"] == "sleeping" => {
            Err(ProbeError::Unexpected("/wake_up".into()))
        }
        200 => Ok(()),
        status => Err(ProbeError::Status("/wake_up".into(), status)),
    }
}

/// Moves the weights to RAM, once the running requests have ended. By default vLLM would end them
/// as if they were whole.
pub async fn put_to_sleep(server: &impl Fetch) -> Result<(), ProbeError> {
    match server.fetch("/sleep?level=1&mode=wait", Some(Bytes::new())).await?.status {
        200 => Ok(()),
        status => {
            // It pauses first, and stays paused if the rest fails.
            wake_up(server).await?;
            Err(ProbeError::Status("/sleep".into(), status))
        }
    }
}
