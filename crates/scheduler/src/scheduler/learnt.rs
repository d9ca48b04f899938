//! What has been learnt, for operators to see and for the next process to start from.

use std::sync::Arc;

use tailwise_prompt::Calibration;

use super::Scheduler;
use crate::lengths::Lengths;
use crate::replica::{CACHE_SCALES, Luck, Replica};
use crate::speed::{Speed, Work};
use crate::{BackendId, PoolId};

/// Restored weights are trusted to within this share, so a changed machine is soon noticed.
const RESTORED_DOUBT: f64 = 0.15;

/// One model on one backend.
#[derive(Clone, Debug, PartialEq)]
pub struct Learnt {
    pub pool: PoolId,
    /// The backend's name for the model.
    pub model: Arc<str>,
    /// At the start of a prompt.
    pub prefill_tokens_per_s: f64,
    /// For one request alone.
    pub decode_tokens_per_s: f64,
    pub cache_tokens: Option<u64>,
    /// How many times longer work takes than it usually does there.
    pub slowdown: f64,
    pub slowed: bool,
    pub knowledge: Knowledge,
}

/// The part that outlives the process. Empty lists and zeros mean that nothing is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Knowledge {
    pub samples: u32,
    /// Seconds for: a request; a prompt token; a prompt token times its depth; a step; a stream in
    /// a step; a token of context in a step.
    pub seconds: Vec<f64>,
    /// The typical error of a predicted first token, as a share of it.
    pub error: f64,
    pub step_tokens: f64,
    pub tokens_per_chunk: f64,
    pub cache_scale: f64,
    pub slots: u32,
    pub token_weights: Vec<f64>,
    /// The pool's: the share of replies longer than 1, 1.4, 2, 2.8, 4 ... tokens, and their mean.
    pub replies_longer: Vec<f64>,
    pub mean_reply: f64,
}

impl Scheduler {
    /// Only models that it offers, and has been measured on.
    pub fn learnt_about(&self, id: BackendId) -> impl Iterator<Item = Learnt> {
        let backend = &self.backends[id.0];
        backend.pools.iter().filter_map(move |&pool| {
            let lengths = &self.pools[pool.0].lengths;
            let replica = self.pools[pool.0]
                .replicas
                .iter()
                .find(|it| it.backend == id && !it.withdrawn && it.speed.is_measured())?;
            let Replica { speed, slowdown, .. } = replica;
            Some(Learnt {
                pool,
                model: replica.offer.model.clone(),
                prefill_tokens_per_s: 1000.0 / speed.seconds(Work::prefill(0, 1000)).max(1e-6),
                decode_tokens_per_s: 1.0 / speed.seconds(Work::decode(1.0, 1.0, 1000.0)).max(1e-6),
                cache_tokens: replica.cache_tokens(),
                slowdown: slowdown.factor(),
                slowed: slowdown.slowed,
                knowledge: Knowledge {
                    samples: speed.samples,
                    seconds: speed.weights().to_vec(),
                    error: speed.error,
                    step_tokens: speed.step_tokens,
                    tokens_per_chunk: speed.tokens_per_chunk,
                    cache_scale: replica.cache_scale,
                    slots: backend.parallelism.learnt,
                    token_weights: replica
                        .calibration
                        .as_ref()
                        .map_or(Vec::new(), |it| it.weights().to_vec()),
                    replies_longer: lengths.longer.to_vec(),
                    mean_reply: lengths.mean,
                },
            })
        })
    }

    /// Starts a model that has not been measured yet from what an earlier process learnt. False
    /// if it has been, or if `known` makes no sense.
    pub fn restore(&mut self, id: BackendId, pool: PoolId, known: &Knowledge) -> bool {
        let pool = &mut self.pools[pool.0];
        let replica =
            pool.replicas.iter_mut().find(|it| it.backend == id && !it.speed.is_measured());
        let (Some(replica), Some(weights)) =
            (replica.filter(|_| known.samples > 0), within(&known.seconds, 1e4))
        else {
            return false;
        };
        let bounded = |value: f64, (least, most): (f64, f64)| value.max(least).min(most);
        replica.speed =
            Speed::around(weights, if known.samples < 50 { 1.0 } else { RESTORED_DOUBT });
        replica.speed.samples = known.samples;
        replica.speed.error = bounded(known.error, (0.02, 1.0));
        replica.speed.step_tokens = bounded(known.step_tokens, (64.0, 1e6));
        replica.speed.tokens_per_chunk = bounded(known.tokens_per_chunk, (1.0, 16.0));
        replica.luck = Luck::AFTER_RESTART;
        replica.cache_scale = bounded(known.cache_scale, CACHE_SCALES);
        replica.calibration = Calibration::restored(&known.token_weights).map(Box::new);
        self.backends[id.0].parallelism.learnt = known.slots;
        if let Some(longer) =
            within(&known.replies_longer, 1.0).filter(|_| pool.service_time.is_zero())
        {
            pool.lengths = Lengths::restored(longer, known.mean_reply);
        }
        true
    }
}

fn within<const N: usize>(values: &[f64], most: f64) -> Option<[f64; N]> {
    values.try_into().ok().filter(|_| values.iter().all(|value| (0.0..=most).contains(value)))
}
