//! What an engine's own metrics said during a run.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailwise_engines::Load;
use tailwise_engines::client::Prober;

use crate::target::Target;

/// Often enough to see the peak of a run of a few seconds, and too seldom to slow an engine.
const PERIOD: Duration = Duration::from_millis(250);

/// `None` is what the engine did not tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct EngineLoad {
    /// From 0 to 1.
    pub kv_usage_peak: Option<f64>,
    pub preemptions: Option<u32>,
}

/// Reads the target's metrics before, during and after `run`.
pub(crate) async fn watch(target: &Target, run: impl Future<Output = ()>) -> EngineLoad {
    let prober = Prober::new(&target.upstream);
    let read = async || tailwise_engines::read_load(&prober, target.engine).await.ok().flatten();
    let before = read().await;
    let (mut kv_usage_peak, mut latest) = (None, None);
    let poll = async {
        loop {
            tokio::time::sleep(PERIOD).await;
            let Some(load) = read().await else { continue };
            // An idle engine holds nothing, which says nothing of a run too short to be seen.
            let busy = load.kv_usage.filter(|_| load.running > 0);
            kv_usage_peak = kv_usage_peak.into_iter().chain(busy).reduce(f64::max);
            latest = Some(load);
        }
    };
    tokio::select! { () = run => {}, () = poll => {} }
    let count = |load: Option<Load>| load?.preemptions;
    let counts = count(read().await.or(latest)).zip(count(before));
    // A count that fell is of an engine that restarted.
    let preemptions = counts.and_then(|(after, before)| after.checked_sub(before));
    EngineLoad { kv_usage_peak, preemptions }
}
