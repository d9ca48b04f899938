//! The deployments behind one public model name, and what is known of the traffic that they get.

use std::collections::HashMap;
use std::time::Duration;

use foldhash::fast::FixedState;
use tailwise_core::Moment;
use tailwise_prompt::Calibration;

use super::backend::Backend;
use super::candidate::Candidate;
use super::demand::Arrivals;
use super::deployment::Deployment;
use super::spills::Spills;
use crate::cache::{Affinities, Directory};
use crate::id::BackendId;
use crate::model::{Completion, ReplyLengths, Speed, Work, moving_average};
use crate::request::Request;
use crate::settings::Rules;

#[derive(Debug)]
pub(crate) struct Pool {
    pub rules: Rules,
    /// Its replies are thrown away, so it takes only shadow copies.
    pub is_shadow: bool,
    /// At most one for each backend. None is ever removed, so an index names one for good.
    pub deployments: Vec<Deployment>,
    indexes: HashMap<BackendId, usize, FixedState>,
    /// One of its backends may have to unload a model to load another.
    pub may_swap: bool,
    pub affinities: Affinities,
    /// Kept only while the pool [is large](Self::is_large).
    pub directory: Directory,
    pub spills: Spills,
    /// Of interactive requests.
    pub arrivals: Arrivals,
    /// Estimates a prompt's tokens.
    pub calibration: Calibration,
    pub lengths: ReplyLengths,
    /// Moving averages over the requests that were dispatched.
    pub mean_prefill: Work,
    pub mean_prompt_tokens: f64,
    /// A moving average of the utilization that those requests found on their backends.
    pub utilization: f64,
    /// A moving average of the time that a request spends on a backend.
    pub service_time: Duration,
    pub dispatches: u64,
    /// The count of dispatches at which the TPOT target lapses, unless another stream comes.
    tpot_lapses_at: u64,
}

impl Pool {
    pub(super) fn new(rules: Rules) -> Self {
        /// A short conversation. The first request replaces it.
        const PRIOR_PROMPT_TOKENS: u32 = 1000;
        Self {
            rules,
            is_shadow: false,
            deployments: Vec::new(),
            indexes: HashMap::default(),
            may_swap: false,
            affinities: Affinities::default(),
            directory: Directory::default(),
            spills: Spills::default(),
            arrivals: Arrivals::default(),
            calibration: Calibration::default(),
            lengths: ReplyLengths::default(),
            mean_prefill: Work::prefill(0, PRIOR_PROMPT_TOKENS),
            mean_prompt_tokens: PRIOR_PROMPT_TOKENS.into(),
            utilization: 0.0,
            service_time: Duration::ZERO,
            dispatches: 0,
            tpot_lapses_at: 0,
        }
    }

    /// The deployments whose backends list the model now.
    pub fn listed(&self) -> impl Iterator<Item = &Deployment> {
        self.deployments.iter().filter(|deployment| !deployment.withdrawn)
    }

    pub fn index_of(&self, backend: BackendId) -> Option<usize> {
        self.indexes.get(&backend).copied()
    }

    pub(super) fn add(&mut self, deployment: Deployment) {
        self.indexes.insert(deployment.backend, self.deployments.len());
        self.deployments.push(deployment);
    }

    /// Whether it has too many deployments to weigh each of them for each request.
    pub fn is_large(&self) -> bool {
        /// Up to this many, a shortlist would save too little to be worth a worse choice.
        const MAX_SMALL_POOL: usize = 32;
        self.deployments.len() > MAX_SMALL_POOL
    }

    pub(super) fn deployment_on(&self, backend: BackendId) -> Option<&Deployment> {
        self.deployments.get(self.index_of(backend)?)
    }

    pub(super) fn deployment_on_mut(&mut self, backend: BackendId) -> Option<&mut Deployment> {
        self.index_of(backend).map(|index| &mut self.deployments[index])
    }

    /// The requests on its backends, those of other pools included.
    pub fn in_flight(&self, backends: &[Backend]) -> u32 {
        self.deployments.iter().map(|deployment| backends[deployment.backend.0].in_flight()).sum()
    }

    /// The TTFT target in seconds, or what stands in for it. The scheduler's other times are
    /// multiples of this, so that it behaves alike on a CPU and on the fastest GPU.
    pub fn time_scale(&self) -> f64 {
        /// The wait for the first token is taken to be a quarter of a whole request.
        const E2E_TO_TTFT: u32 = 4;
        /// The ratio of the default targets, 2 s and 100 ms.
        const TTFT_TO_TPOT: u32 = 20;
        /// The default TTFT target.
        const DEFAULT_SECONDS: f64 = 2.0;

        let slo = &self.rules.slo;
        let target = slo
            .ttft
            .or(slo.e2e.map(|e2e| e2e / E2E_TO_TTFT))
            .or(slo.tpot.map(|tpot| tpot * TTFT_TO_TPOT));
        target.map_or(DEFAULT_SECONDS, |target| target.as_secs_f64())
    }

    /// A wait in seconds that is too short to be worth a trip through the queue.
    pub fn negligible_wait(&self) -> f64 {
        /// 10 ms at the default target.
        const SHARE_OF_TARGET: f64 = 0.005;
        self.time_scale() * SHARE_OF_TARGET
    }

    /// How many seconds count as recent.
    pub fn recent_window(&self) -> f64 {
        /// In TTFT targets: long enough to even out single requests, short enough to follow a burst.
        const TARGETS: f64 = 4.0;
        self.time_scale() * TARGETS
    }

    /// The TPOT target in seconds; `None` while no request is judged by it.
    pub fn tpot_target(&self) -> Option<f64> {
        self.rules.slo.tpot.filter(|_| self.has_streams()).map(|target| target.as_secs_f64())
    }

    /// Whether any of its recent requests has streamed.
    pub fn has_streams(&self) -> bool {
        self.dispatches < self.tpot_lapses_at
    }

    /// A mean request's tokens, prompt and reply together.
    pub fn mean_tokens(&self) -> f64 {
        self.mean_prompt_tokens + self.lengths.mean
    }

    /// The tokens expected in each of a request's replies.
    pub fn expected_output(&self, request: &Request) -> f64 {
        if !request.endpoint.generates() {
            return 0.0;
        }
        self.lengths.mean.min(request.max_output.map_or(f64::INFINITY, f64::from))
    }

    /// The tokens expected of a whole request, given those of its prompt.
    pub fn expected_tokens(&self, request: &Request, prompt_tokens: u32) -> f64 {
        f64::from(prompt_tokens) + self.expected_output(request) * request.replies()
    }

    /// The KV tokens to reserve for a request's replies under a hard limit. Passing that limit fails
    /// every stream, so this errs on the high side.
    pub(super) fn kv_for_replies(&self, request: &Request) -> u32 {
        /// A reply gets room for this many times a long one, and for at least this many tokens.
        const LONG_REPLY_MARGIN: f64 = 1.5;
        const MIN_REPLY_TOKENS: f64 = 1024.0;

        if !request.endpoint.generates() {
            return 0;
        }
        let room = (self.lengths.long() * LONG_REPLY_MARGIN).max(MIN_REPLY_TOKENS) as u32;
        let reply = request.max_output.unwrap_or(room).min(room);
        reply.saturating_mul(request.choices).saturating_mul(request.prompt.inputs)
    }

    /// The speed of the measured deployment that prefills a mean request soonest.
    pub fn best_speed(&self) -> Option<&Speed> {
        let measured =
            self.deployments.iter().map(Deployment::speed).filter(|speed| speed.is_measured());
        let work = Work::REQUEST + self.mean_prefill;
        measured.min_by(|one, other| one.seconds(work).total_cmp(&other.seconds(work)))
    }

    /// The speed to plan with for a deployment that has timed only a few whole replies. Those do not
    /// tell prefill from decode, so like backends would seem unlike. Unless it is clearly different,
    /// it is taken to be as fast as the best known of those that state the same sizes.
    pub fn presumed_speed<'a>(&'a self, deployment: &'a Deployment) -> &'a Speed {
        /// From this many samples on, the deployment's own fit is the better guess.
        const FEW_SAMPLES: u32 = 25;
        /// A mean request takes this many times as long on one of two backends that clearly differ.
        const CLEAR_RATIO: f64 = 2.5;

        let own = deployment.speed();
        if own.samples >= FEW_SAMPLES || self.has_streams() {
            return own;
        }
        let decode = Work::decode(self.lengths.mean, 1.0, self.mean_prompt_tokens);
        let seconds = |speed: &Speed| speed.seconds(Work::REQUEST + self.mean_prefill + decode);
        let is_alike = |other: &&Speed| {
            (1.0 / CLEAR_RATIO..CLEAR_RATIO).contains(&(seconds(own) / seconds(other)))
        };
        let twins = self.listed().filter(|other| other.model == deployment.model);
        let best_known = twins.map(Deployment::speed).max_by_key(|speed| speed.samples);
        best_known.filter(is_alike).unwrap_or(own)
    }

    /// A deployment that is passed over this many times may have changed its speed unseen.
    pub fn dispatches_until_stale(&self) -> u64 {
        const LEAST: u64 = 100;
        /// In a large pool. This keeps all rechecks together under an eighth of the traffic.
        const PER_DEPLOYMENT: u64 = 8;
        LEAST.max(self.deployments.len() as u64 * PER_DEPLOYMENT)
    }

    /// How many dispatches have gone elsewhere since the deployment was last chosen.
    pub fn times_passed_over(&self, deployment: usize) -> u64 {
        self.dispatches - self.deployments[deployment].last_used
    }

    pub(super) fn dispatched(
        &mut self,
        now: Moment,
        request: &Request,
        chosen: &Candidate,
        backend: &Backend,
        is_backfill: bool,
    ) {
        /// After a stream, steps are kept short for this many dispatches, in case another comes.
        const TPOT_LIFETIME: u64 = 500;
        /// The mean request is averaged over this many dispatches, as prompts vary widely.
        const MEAN_WINDOW: u64 = 100;
        /// In dispatches. Each deployment's figure is already an average over time.
        const UTILIZATION_WINDOW: f64 = 16.0;

        let is_stale = self.times_passed_over(chosen.deployment) >= self.dispatches_until_stale();
        self.dispatches += 1;
        if request.streams {
            self.tpot_lapses_at = self.dispatches + TPOT_LIFETIME;
        }
        if !request.endpoint.is_opaque() {
            let gain = 1.0 / self.dispatches.min(MEAN_WINDOW) as f64;
            self.mean_prefill =
                self.mean_prefill.scaled(1.0 - gain) + chosen.prefill().scaled(gain);
            self.mean_prompt_tokens +=
                (f64::from(chosen.count.tokens) - self.mean_prompt_tokens) * gain;
        }
        self.affinities.record(request, chosen.deployment);
        if self.is_large() {
            self.directory.record(
                &request.prompt.blocks,
                chosen.deployment,
                self.deployments.len(),
            );
        }
        let is_stale = is_stale || self.spills.is_recheck_due();
        self.spills.dispatched();

        let slots = backend.parallelism.slots().map_or(f64::INFINITY, f64::from);
        let decode =
            Work::share_of_decode(self.expected_output(request), chosen.count.tokens.into(), slots);
        let window = self.recent_window();
        let deployment = &mut self.deployments[chosen.deployment];
        (deployment.last_used, deployment.last_started) = (self.dispatches, Some(now));
        if deployment.speed().is_measured() {
            let found = deployment.recent_work.utilization(now, window, deployment.speed()).total;
            self.utilization += (found - self.utilization) / UTILIZATION_WINDOW;
        }
        let recent =
            if is_backfill { &mut deployment.recent_backfill } else { &mut deployment.recent_work };
        recent.add(now, window, chosen.prefill(), decode);
        if is_stale {
            deployment.performance.speed.mark_stale();
        }
    }

    /// Learns from a request that the deployment at `index` has served.
    pub(super) fn learn(&mut self, request: &Request, index: usize, completion: &Completion<'_>) {
        /// In requests. It is short, so that `Retry-After` follows the present load.
        const SERVICE_TIME_WINDOW: u32 = 16;

        let took = completion.ended.since(completion.timing.started);
        self.service_time = moving_average(self.service_time, took, SERVICE_TIME_WINDOW);
        self.lengths.learn(completion.served.output_tokens.unwrap_or(0));
        let deployment = &mut self.deployments[index];
        // Engines differ in how they run and count several replies to one request.
        if request.has_one_reply() {
            deployment.learn(completion);
        }
        let counts_whole_prompt = request.choices == 1 && !request.allows_truncation;
        if let Some(reported) = completion.served.prompt_tokens.filter(|_| counts_whole_prompt) {
            let own = &mut deployment.calibration;
            own.get_or_insert_with(|| Box::new(self.calibration.as_prior()))
                .learn(&request.prompt, reported);
            self.calibration.learn(&request.prompt, reported);
        }
    }
}
