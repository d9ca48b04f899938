//! What has been learnt of a deployment, for operators to see and the next process to start from.

use std::sync::Arc;
use std::time::Duration;

use tailwise_prompt::Calibration;

use super::backend::Backend;
use super::deployment::Deployment;
use super::pool::Pool;
use crate::cache::CacheScale;
use crate::id::{BackendId, PoolId};
use crate::model::{MICROSECOND, Performance, REFERENCE_TOKENS, ReplyLengths, Speed, Work};

/// What has been learnt of one model on one backend.
#[derive(Clone, Debug, PartialEq)]
pub struct Learnt {
    pub pool: PoolId,
    /// The backend's name for the model.
    pub model: Arc<str>,
    /// At the start of a prompt. `None` until a prompt has been long enough to show it.
    pub prefill_tokens_per_s: Option<f64>,
    /// For one request alone.
    pub decode_tokens_per_s: f64,
    pub cache_tokens: Option<u64>,
    /// How long the model takes to load, if a request has had to wait for that.
    pub load_time: Option<Duration>,
    /// How many times as long work takes as it usually does there.
    pub slowdown: f64,
    pub slowed: bool,
    pub knowledge: Knowledge,
}

/// The part of [`Learnt`] that outlives the process. Empty lists and zeros mean "unknown".
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Knowledge {
    pub samples: u32,
    /// Seconds for: a request; a prompt token; a prompt token times its depth; a step; a stream in
    /// a step; a token of context in a step.
    pub seconds: Vec<f64>,
    /// The typical error of a predicted first token, as a share of it.
    pub error: f64,
    /// The prompt tokens that the engine prefills in one step.
    pub step_tokens: f64,
    pub tokens_per_chunk: f64,
    /// The cache's real size over its stated size.
    pub cache_scale: f64,
    pub slots: u32,
    /// The weights of the token count's estimate.
    pub token_weights: Vec<f64>,
    /// The pool's: the share of replies longer than 1, 1.4, 2, 2.8, 4 ... tokens, and their mean.
    pub replies_longer: Vec<f64>,
    pub mean_reply: f64,
    /// Whether a prompt has been long enough to show the prefill rate, if that was noted.
    pub has_timed_prefill: Option<bool>,
}

impl Learnt {
    pub(super) fn of(id: PoolId, pool: &Pool, backend: &Backend, deployment: &Deployment) -> Self {
        let Performance { speed, slowdown, .. } = &deployment.performance;
        let calibration = deployment.calibration.as_ref();
        Self {
            pool: id,
            model: deployment.model.model.clone(),
            prefill_tokens_per_s: speed.prefill_rate(),
            decode_tokens_per_s: 1.0 / speed.idle_step(REFERENCE_TOKENS).max(MICROSECOND),
            cache_tokens: deployment.cache_tokens(),
            load_time: Some(deployment.load_time).filter(|time| !time.is_zero()),
            slowdown: slowdown.factor(),
            slowed: slowdown.slowed,
            knowledge: Knowledge {
                samples: speed.samples,
                seconds: speed.weights().to_vec(),
                error: speed.error,
                step_tokens: speed.step_tokens,
                tokens_per_chunk: speed.tokens_per_chunk,
                cache_scale: deployment.cache_scale.get(),
                slots: backend.parallelism.learnt,
                token_weights: calibration.map_or_else(Vec::new, |own| own.weights().to_vec()),
                replies_longer: pool.lengths.longer.to_vec(),
                mean_reply: pool.lengths.mean,
                has_timed_prefill: Some(speed.has_timed_prefill),
            },
        }
    }
}

impl Knowledge {
    /// Returns false, and changes nothing, if the deployment has been measured or these figures make
    /// no sense.
    pub(super) fn restore(&self, pool: &mut Pool, id: BackendId, backend: &mut Backend) -> bool {
        /// No engine takes hours for one request or token, so a larger weight means a damaged file.
        const MAX_SECONDS: f64 = 1e4;
        /// In tokens a second. A higher one, in a file that does not say, came from short prompts.
        const MAX_LIKELY_PREFILL_RATE: f64 = 1e5;

        let Some(deployment) = pool.deployment_on_mut(id) else { return false };
        let Some(weights) = all_within(&self.seconds, MAX_SECONDS) else { return false };
        if self.samples == 0 || deployment.speed().is_measured() {
            return false;
        }
        let Self { samples, error, step_tokens, tokens_per_chunk, .. } = *self;
        let mut speed = Speed::restored(weights, samples, error, step_tokens, tokens_per_chunk);
        let rate = f64::from(REFERENCE_TOKENS) / speed.seconds(Work::prefill(0, REFERENCE_TOKENS));
        speed.has_timed_prefill = self.has_timed_prefill.unwrap_or(rate <= MAX_LIKELY_PREFILL_RATE);
        deployment.performance.restore(speed);
        deployment.cache_scale = CacheScale::new(self.cache_scale);
        deployment.calibration = Calibration::restored(&self.token_weights).map(Box::new);
        backend.parallelism.learnt = self.slots;
        let has_served = !pool.service_time.is_zero();
        if let Some(longer) = all_within(&self.replies_longer, 1.0).filter(|_| !has_served) {
            pool.lengths = ReplyLengths::restored(longer, self.mean_reply);
        }
        true
    }
}

/// `None` unless there are `N` values, each from zero to `most`.
fn all_within<const N: usize>(values: &[f64], most: f64) -> Option<[f64; N]> {
    values.try_into().ok().filter(|_| values.iter().all(|value| (0.0..=most).contains(value)))
}
