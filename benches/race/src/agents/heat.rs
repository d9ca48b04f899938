//! One run: a fresh fleet, a fresh router, and a number of agents.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailwise_emulator::{Options, Profile};
use tailwise_workload::{Agents, Conversations, Replay};
use tokio::time::sleep;

use super::fleet::Fleet;
use super::score::{SLO, Score};
use crate::contender::Contender;
use crate::replicas::Entrant;
use crate::results::Timeliness;
use crate::runner::Run;
use crate::tuning::Setting;

/// The time that an agent's tool takes.
const PAUSE: Duration = Duration::from_secs(2);

pub struct Heat {
    pub point: Point,
    pub contender: Contender,
    pub binary: PathBuf,
    pub engines: Vec<Profile>,
    /// Where real vLLM is installed. Without it, the engines are emulated.
    pub vllm: Option<PathBuf>,
    pub conversations: Arc<Conversations>,
    pub duration: Duration,
}

/// What makes one run a repeat of another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// The traffic, the fleet and the length of the run.
    pub case: String,
    pub contender: String,
    /// A hash of tailwise's binary, so that a new build is raced afresh.
    pub build: Option<String>,
    pub agents: u16,
    pub seed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub point: Point,
    #[serde(flatten)]
    pub score: Score,
    /// Of the prompt tokens after the warm-up, by the engines' own counters.
    pub cache_hit_share: f64,
    #[serde(flatten)]
    pub timeliness: Timeliness,
}

impl Run for Heat {
    type Outcome = Outcome;

    fn name(&self) -> String {
        let Point { contender, agents, seed, .. } = &self.point;
        format!("{contender} with {agents} agents, seed {seed}")
    }

    async fn run(&self) -> anyhow::Result<Outcome> {
        let mut fleet = match &self.vllm {
            Some(installed) => Fleet::real(&self.engines, installed).await?,
            None => Fleet::emulated(&self.engines, self.point.seed).await?,
        };
        let (backends, calls) = (fleet.backends.clone(), &self.conversations.turns(0));
        let setting = Setting { backends, calls, slo: SLO, redis: None };
        let mut router = Entrant::start(self.contender, &self.binary, setting).await?;

        let agents = Agents {
            replay: Replay {
                target: router.address,
                model: Options::DEFAULT_MODEL.into(),
                api: self.contender.api,
                // An agent never hangs up, which would shed load on the router's behalf.
                timeout: 2 * self.duration,
            },
            conversations: Arc::clone(&self.conversations),
            count: self.point.agents.into(),
            pause: PAUSE,
            duration: self.duration,
        };
        let warm_up = self.duration / 4;
        let warm_counters = async {
            sleep(warm_up).await;
            fleet.counters().await
        };
        let ((turns, lateness), before) = tokio::join!(agents.run(), warm_counters);
        router.check_alive()?;
        fleet.check_alive()?;

        let (before, after) = (before?, fleet.counters().await?);
        let prompt_tokens = after.prompt_tokens - before.prompt_tokens;
        Ok(Outcome {
            point: self.point.clone(),
            score: Score::of(&turns, warm_up..self.duration),
            cache_hit_share: (after.cached_tokens - before.cached_tokens) / prompt_tokens.max(1.0),
            timeliness: Timeliness::of(lateness, 1.0),
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.2} turns a second", self.score.turns_per_s)?;
        if let Some(failure) = &self.score.first_failure {
            write!(out, " ({} failed, such as: {failure})", self.score.failed)?;
        }
        if self.timeliness.starved { write!(out, " (starved)") } else { Ok(()) }
    }
}
