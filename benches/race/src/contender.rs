//! A router, and the choices that an operator would make for it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use tailwise_emulator::Profile;
use tailwise_workload::Api;

const ON_LIKE_ENGINES: &str = "nginx haproxy smg smg:balance16 vllm-router \
    vllm-router:completions sglang-router sglang-router:completions";
const ON_UNLIKE_ENGINES: &str = "nginx:top5 nginx:top3 haproxy:top5 haproxy:top3 smg:top5 \
    smg:top3 smg:top3:balance16 vllm-router:top3 vllm-router:top3:completions \
    sglang-router:top3 sglang-router:top3:completions";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Tailwise,
    /// Another build of tailwise.
    Baseline,
    Nginx,
    Haproxy,
    Smg,
    VllmRouter,
    SglangRouter,
}

impl Program {
    pub const ALL: [Self; 7] = [
        Self::Tailwise,
        Self::Baseline,
        Self::Nginx,
        Self::Haproxy,
        Self::Smg,
        Self::VllmRouter,
        Self::SglangRouter,
    ];

    /// From a contender's name.
    pub fn of(contender: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|program| contender.split(':').next() == Some(program.name()))
    }

    pub fn is_tailwise(self) -> bool {
        matches!(self, Self::Tailwise | Self::Baseline)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tailwise => "tailwise",
            Self::Baseline => "baseline",
            Self::Nginx => "nginx",
            Self::Haproxy => "haproxy",
            Self::Smg => "smg",
            Self::VllmRouter => "vllm-router",
            Self::SglangRouter => "sglang-router",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contender {
    pub program: Program,
    /// How many of the fleet's engines it is given, from the first. The slow ones come last.
    pub top: Option<usize>,
    /// The gap in requests between engines at which a cache-aware peer gives up affinity.
    pub balance: Option<u32>,
    pub api: Api,
    /// Tailwise's, which share a Redis behind a round-robin balancer.
    pub replicas: Option<usize>,
    /// Tailwise's `prefix` policy.
    pub prefix: bool,
    pub programs: Option<Programs>,
}

/// vllm-router's program scheduling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Programs {
    /// Switched on, and no more.
    Default,
    /// Told the engines' memory and speed, as its manual advises.
    Calibrated,
}

impl Contender {
    pub fn standard(fleet: &[Profile]) -> anyhow::Result<Vec<Self>> {
        let are_alike = fleet.windows(2).all(|pair| pair[0] == pair[1]);
        let peers = if are_alike { ON_LIKE_ENGINES } else { ON_UNLIKE_ENGINES };
        ["tailwise"].into_iter().chain(peers.split(' ')).map(str::parse).collect()
    }

    pub fn engines(self, fleet: &[Profile]) -> anyhow::Result<&[Profile]> {
        let engines = fleet.get(..self.top.unwrap_or(fleet.len()));
        engines.with_context(|| format!("{self}: the fleet has only {} engines", fleet.len()))
    }
}

/// Reads `PROGRAM[:topN][:balanceN][:completions][:replicasN][:prefix][:programs|:calibrated]`.
impl FromStr for Contender {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut parts = text.split(':');
        let name = parts.next().unwrap_or_default();
        let Some(program) = Program::of(name) else {
            bail!("{name:?} is not one of: {}", Program::ALL.map(Program::name).join(", "));
        };
        let mut contender = Self {
            program,
            top: None,
            balance: None,
            api: Api::Chat,
            replicas: None,
            prefix: false,
            programs: None,
        };
        for part in parts {
            if let Some(Ok(count @ 1..)) = part.strip_prefix("top").map(str::parse) {
                contender.top = Some(count);
            } else if let Some(Ok(gap)) = part.strip_prefix("balance").map(str::parse) {
                let has_threshold =
                    matches!(program, Program::Smg | Program::VllmRouter | Program::SglangRouter);
                ensure!(has_threshold, "{name} has no balance threshold");
                contender.balance = Some(gap);
            } else if let Some(Ok(count @ 1..=16)) = part.strip_prefix("replicas").map(str::parse) {
                ensure!(program.is_tailwise(), "only tailwise is raced in replicas");
                contender.replicas = Some(count);
            } else if part == "prefix" {
                ensure!(program.is_tailwise(), "only tailwise has the prefix policy");
                contender.prefix = true;
            } else if matches!(part, "programs" | "calibrated") {
                ensure!(program == Program::VllmRouter, "only vllm-router schedules programs");
                contender.programs =
                    Some(if part == "programs" { Programs::Default } else { Programs::Calibrated });
            } else {
                ensure!(
                    part == "completions",
                    "{part:?} is not topN, balanceN, completions, replicasN, prefix, programs \
                     or calibrated"
                );
                contender.api = Api::Completions;
            }
        }
        Ok(contender)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let top = self.top.map(|count| format!(":top{count}")).unwrap_or_default();
        let balance = self.balance.map(|gap| format!(":balance{gap}")).unwrap_or_default();
        let api = if self.api == Api::Completions { ":completions" } else { "" };
        let replicas = self.replicas.map(|count| format!(":replicas{count}")).unwrap_or_default();
        let prefix = if self.prefix { ":prefix" } else { "" };
        let programs = match self.programs {
            None => "",
            Some(Programs::Default) => ":programs",
            Some(Programs::Calibrated) => ":calibrated",
        };
        write!(out, "{}{top}{balance}{api}{replicas}{prefix}{programs}", self.program.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_contender_has_one_name_however_it_is_written() {
        let contender: Contender = "smg:completions:balance16:top3".parse().unwrap();
        assert_eq!(contender.to_string(), "smg:top3:balance16:completions");
        for bad in ["envoy", "smg:top0", "smg:fast", "nginx:balance4", "smg:prefix", "smg:programs"]
        {
            assert!(bad.parse::<Contender>().is_err(), "{bad}");
        }
    }

    #[test]
    fn only_unlike_engines_are_raced_in_subsets() {
        for (fleet, has_subsets) in [("mixed", true), ("uniform", false)] {
            let all = Contender::standard(&Profile::fleet(fleet).unwrap()).unwrap();
            assert_eq!(all.iter().any(|it| it.top.is_some()), has_subsets);
        }
    }
}
