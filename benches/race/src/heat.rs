//! One run: a fresh fleet, a fresh router, and a trace at one rate.

use std::net::Ipv4Addr;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tailwise_emulator::{Emulator, Options, Profile};
use tailwise_workload::{Replay, Trace};

use crate::contender::Contender;
use crate::replicas::Entrant;
use crate::results::{Outcome, Point, Timeliness};
use crate::runner::Run;
use crate::score::{Score, Slo};
use crate::tuning::Setting;

/// Far past the SLO, because a client that hangs up sheds load on the router's behalf.
const REPLY_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Heat {
    pub point: Point,
    pub contender: Contender,
    pub binary: PathBuf,
    pub engines: Vec<Profile>,
    pub trace: Arc<Trace>,
    pub give_up: f64,
}

impl Run for Heat {
    type Outcome = Outcome;

    fn name(&self) -> String {
        format!("{} {} at {} req/s", self.point.case, self.contender, self.point.rate)
    }

    /// The engines share the replay's runtime, so its timers' lateness is theirs too.
    async fn run(&self) -> anyhow::Result<Outcome> {
        let Point { rate, speed, requests, .. } = self.point;
        let fleet = self.start_fleet().await?;
        let slo = Slo::at_speed(speed);
        let backends = fleet.iter().map(Emulator::address).zip(self.engines.clone()).collect();
        let setting = Setting { backends, calls: &self.trace.calls, slo, redis: None };
        let mut router = Entrant::start(self.contender, &self.binary, setting).await?;

        let replay = Replay {
            target: router.address,
            model: Options::DEFAULT_MODEL.into(),
            api: self.contender.api,
            timeout: REPLY_TIMEOUT.div_f64(speed),
        };
        let warm_up = requests / 10;
        let mut score = Score { scored: requests - warm_up, ..Score::default() };
        let observe = |index, result| match index < warm_up {
            true => ControlFlow::Continue(()),
            false => score.add(result, slo, self.give_up),
        };
        let lateness = replay.run(&self.trace.at_rate(rate * speed), observe).await;
        router.check_alive()?;

        let totals: Vec<_> = fleet.iter().map(|engine| engine.load().totals).collect();
        let prompt_tokens: Vec<_> = totals.iter().map(|it| it.prompt_tokens).collect();
        let cached: u64 = totals.iter().map(|it| it.cached_tokens).sum();
        Ok(Outcome {
            point: self.point.clone(),
            engines: "emulated".into(),
            score,
            cache_hit_share: cached as f64 / prompt_tokens.iter().sum::<u64>().max(1) as f64,
            prompt_tokens_by_engine: prompt_tokens,
            timeliness: Timeliness::of(lateness, speed),
        })
    }
}

impl Heat {
    async fn start_fleet(&self) -> anyhow::Result<Vec<Emulator>> {
        let mut fleet = Vec::new();
        for (index, &profile) in (0..).zip(&self.engines) {
            let seed = self.point.seed.wrapping_add(index);
            let options = Options { speed: self.point.speed, seed, ..Options::new(profile) };
            fleet.push(Emulator::start((Ipv4Addr::LOCALHOST, 0).into(), options).await?);
        }
        Ok(fleet)
    }
}
