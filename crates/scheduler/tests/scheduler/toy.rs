//! Engines that only wait, as a hosted API, a balancer over many servers or a mock seems to.

use tailwise_core::{Moment, OnOverload, Policy, Slo};
use tailwise_scheduler::*;

use crate::fleet::{Fleet, model};

const TICK: f64 = 0.002;

/// Times are seconds.
#[derive(Clone, Copy)]
pub struct Toy {
    pub delay: (f64, f64),
    pub per_prompt_token: f64,
    pub prefills_overlap: bool,
    pub step: f64,
    pub per_stream: f64,
    /// The share of replies that it sends whole at their end.
    pub buffered: f64,
}

pub const TOY: Toy = Toy {
    delay: (0.05, 0.05),
    per_prompt_token: 2e-5,
    prefills_overlap: false,
    step: 0.02,
    per_stream: 0.0,
    buffered: 0.0,
};

/// Two like engines, and their traffic.
#[derive(Clone, Copy)]
pub struct Case {
    pub toy: Toy,
    pub slo: Slo,
    pub rate: f64,
    pub streams: bool,
    pub output_tokens: (u32, u32),
}

struct Job {
    ticket: Ticket,
    progress: Progress,
    arrived: f64,
    tokens: (u32, u32),
    is_buffered: bool,
    /// With when its next token is due.
    backend: Option<(usize, f64)>,
    made: u32,
    first_token: Option<f64>,
}

impl Case {
    /// The share of 600 requests that meet the SLO, from a cold start.
    pub fn attainment(&self, policy: Policy, on_overload: OnOverload, seed: u64) -> f64 {
        const REQUESTS: u32 = 600;
        let backends = vec![(Capacity::default(), model()); 2];
        let mut fleet = Fleet::of(Rules { policy, slo: self.slo }, backends);
        fleet.on_overload = on_overload;
        let (mut rng, toy) = (fastrand::Rng::with_seed(seed), self.toy);
        let (mut jobs, mut sent, mut met) = (Vec::new(), 0, 0);
        let mut prefilling_until = [0f64; 2];
        while sent < REQUESTS || !jobs.is_empty() {
            fleet.pass(TICK);
            let now = fleet.now.seconds_after(Moment::ORIGIN);
            if sent < REQUESTS && rng.f64() < self.rate * TICK {
                jobs.push(self.arrive(&mut fleet, &mut rng, now));
                sent += 1;
            }
            let is_on =
                |at| move |job: &&Job| job.backend.is_some_and(|(backend, _)| backend == at);
            let streams = [0, 1].map(|at| jobs.iter().filter(is_on(at)).count() as f64);
            jobs.retain_mut(|job| {
                let Some((at, due)) = job.backend else {
                    let Some(decision) = fleet.decision(job.ticket) else { return true };
                    let Ok(Placement { backend: BackendId(at), .. }) = decision else {
                        fleet.scheduler.finish(fleet.now, job.ticket, Ending::Unused);
                        return false;
                    };
                    let ready = now + toy.delay.0 + (toy.delay.1 - toy.delay.0) * rng.f64();
                    let start =
                        if toy.prefills_overlap { ready } else { ready.max(prefilling_until[at]) };
                    prefilling_until[at] = start + toy.per_prompt_token * f64::from(job.tokens.0);
                    job.backend = Some((at, prefilling_until[at]));
                    return true;
                };
                if due <= now {
                    job.backend = Some((at, due + toy.step + toy.per_stream * streams[at]));
                    self.make_token(&mut fleet, job, now);
                }
                let has_ended = job.made == job.tokens.1;
                met += u32::from(has_ended && self.end(&mut fleet, job, now));
                !has_ended
            });
        }
        f64::from(met) / f64::from(REQUESTS)
    }

    fn arrive(&self, fleet: &mut Fleet, rng: &mut fastrand::Rng, now: f64) -> Job {
        let tokens = (rng.u32(100..1000), rng.u32(self.output_tokens.0..self.output_tokens.1));
        let request = Request { streams: self.streams, ..fleet.request(tokens.0) };
        Job {
            progress: request.progress.clone(),
            ticket: fleet.submit(request),
            arrived: now,
            tokens,
            is_buffered: rng.f64() < self.toy.buffered,
            backend: None,
            made: 0,
            first_token: None,
        }
    }

    fn make_token(&self, fleet: &mut Fleet, job: &mut Job, now: f64) {
        job.made += 1;
        if self.streams && (!job.is_buffered || job.made == job.tokens.1) {
            if job.first_token.is_none() {
                job.first_token = Some(now);
                fleet.scheduler.first_token(fleet.now, job.ticket);
            }
            job.progress.set(job.made);
        }
    }

    /// Returns whether it met the SLO.
    fn end(&self, fleet: &mut Fleet, job: &Job, now: f64) -> bool {
        let decoding = job.first_token.map(|at| now - at);
        let served = Served {
            output_tokens: Some(job.made),
            decode_time: decoding.map(std::time::Duration::from_secs_f64),
            ..Served::default()
        };
        fleet.scheduler.finish(fleet.now, job.ticket, Ending::Served(served));
        let times = [
            (job.first_token.map(|at| at - job.arrived), self.slo.ttft),
            (decoding.map(|time| time / f64::from(job.made - 1)), self.slo.tpot),
            (Some(now - job.arrived), self.slo.e2e),
        ];
        times.iter().all(|(time, most)| {
            time.zip(*most).is_none_or(|(time, most)| time <= most.as_secs_f64())
        })
    }
}
