//! How many backends a pool's interactive requests need, for an autoscaler.

use tailwise_core::Moment;

use super::{Backend, Deployment, Pool};
use crate::model::{MICROSECOND, Work};

/// The requests that have arrived lately, whatever became of them. The sums decay exponentially.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arrivals {
    as_of: Moment,
    requests: f64,
    prompt_tokens: f64,
    output_tokens: f64,
}

impl Arrivals {
    /// In seconds. An engine takes minutes to start, so a shorter burst is no reason to add one.
    const WINDOW: f64 = 60.0;

    pub fn add(&mut self, now: Moment, prompt_tokens: u32, output_tokens: f64) {
        *self = self.at(now);
        self.requests += 1.0;
        self.prompt_tokens += f64::from(prompt_tokens);
        self.output_tokens += output_tokens;
    }

    fn at(self, now: Moment) -> Self {
        let kept = (self.as_of.seconds_after(now) / Self::WINDOW).exp();
        Self {
            as_of: now,
            requests: self.requests * kept,
            prompt_tokens: self.prompt_tokens * kept,
            output_tokens: self.output_tokens * kept,
        }
    }
}

impl Pool {
    /// How many backends like its present ones would serve its recent arrivals inside the SLO.
    /// `None` until one has been measured.
    pub fn backends_needed(&self, now: Moment, backends: &[Backend]) -> Option<f64> {
        /// Bursts leave about this share of a backend's time usable, at 99% attainment.
        const USABLE_SHARE: f64 = 0.8;

        let Arrivals { requests, prompt_tokens, output_tokens, .. } = self.arrivals;
        let (prompt, output) =
            (prompt_tokens / requests.max(1.0), output_tokens / requests.max(1.0));
        // Deployments that have gone still tell the speed, so that a fleet can grow from nothing.
        let has_listed = self.listed().any(|it| it.speed().is_measured());
        let measured = self.deployments.iter().filter(|it| {
            it.speed().is_measured()
                && !backends[it.backend.0].is_hosted
                && it.withdrawn != has_listed
        });
        let rates: Vec<_> =
            measured.map(|it| 1.0 / self.seconds_for(it, backends, prompt, output)).collect();
        let mean_rate = rates.iter().sum::<f64>() / rates.len() as f64;
        let offered = self.arrivals.at(now).requests / Arrivals::WINDOW;
        (!rates.is_empty()).then(|| offered / (mean_rate * USABLE_SHARE))
    }

    /// The time that a request takes of a deployment whose batches are as full as its slots, its
    /// memory and the TPOT target allow.
    fn seconds_for(&self, on: &Deployment, backends: &[Backend], prompt: f64, output: f64) -> f64 {
        let (speed, context) = (on.speed(), prompt + output / 2.0);
        let prefill = speed.seconds(self.mean_prefill) * prompt / self.mean_prompt_tokens.max(1.0);
        let slots = backends[on.backend.0].parallelism.slots().map_or(f64::INFINITY, f64::from);
        let in_memory = on.model.kv_tokens.map_or(f64::INFINITY, |it| f64::from(it) / context);
        let decode = Work::share_of_decode(output, context, slots.min(in_memory).max(1.0));
        // However large the batch, each step's fixed cost comes out of the TPOT target.
        let step = speed.seconds(Work::decode(1.0, 0.0, 0.0));
        let stepping = self.rules.slo.tpot.map_or(0.0, |target| step / target.as_secs_f64());
        let shared = prefill + speed.seconds(Work::share_of_decode(output, context, f64::INFINITY));
        let alone = speed.idle_decode(output, context as u32) + prefill;
        let paced = (shared / (1.0 - stepping).max(MICROSECOND)).min(alone);
        (prefill + speed.seconds(decode)).max(paced).max(MICROSECOND)
    }
}
