//! vLLM engines that report no cached tokens: emulated, or real with steps that take a GPU's time.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::Context;
use serde_json::json;
use tailwise_emulator::{Emulator, Options, Profile};
use tokio::net::TcpSocket;
use tokio::process::Command;

use crate::process::{Process, get, reserve_port};

const START_SCRIPT: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/real/engines/start.sh");

#[derive(Default)]
pub struct Fleet {
    pub backends: Vec<(SocketAddr, Profile)>,
    emulated: Vec<Emulator>,
    real: Vec<(Process, TcpSocket)>,
}

/// The whole fleet's, since it started.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub prompt_tokens: f64,
    pub cached_tokens: f64,
}

impl Fleet {
    pub async fn emulated(profiles: &[Profile], seed: u64) -> anyhow::Result<Self> {
        let (mut fleet, first_seed) = (Self::default(), seed.wrapping_mul(profiles.len() as u64));
        for (index, &profile) in (0..).zip(profiles) {
            let seed = first_seed.wrapping_add(index);
            let options = Options { seed, prompt_tokens_details: false, ..Options::new(profile) };
            let engine = Emulator::start((Ipv4Addr::LOCALHOST, 0).into(), options).await?;
            fleet.backends.push((engine.address(), profile));
            fleet.emulated.push(engine);
        }
        Ok(fleet)
    }

    /// `installed` is the folder that was given to `install.sh`.
    pub async fn real(profiles: &[Profile], installed: &Path) -> anyhow::Result<Self> {
        let mut fleet = Self::default();
        for &profile in profiles {
            let port = reserve_port()?;
            let address = port.local_addr()?;
            let mut command = timed_vllm(installed, address.port(), profile);
            fleet.real.push((Process::spawn(&mut command, tempfile::tempdir()?)?, port));
            fleet.backends.push((address, profile));
        }
        for ((process, _), &(address, _)) in fleet.real.iter_mut().zip(&fleet.backends) {
            process.wait_until(async || get(address, "/health").await.is_some()).await?;
        }
        Ok(fleet)
    }

    pub fn check_alive(&mut self) -> anyhow::Result<()> {
        self.real.iter_mut().try_for_each(|(process, _)| process.check_alive())
    }

    pub async fn counters(&self) -> anyhow::Result<Counters> {
        let mut sum = Counters::default();
        for &(address, _) in &self.backends {
            let metrics = get(address, "/metrics").await.context("an engine gave no metrics")?;
            sum.prompt_tokens += sample(&metrics, "vllm:prefix_cache_queries_total")?;
            sum.cached_tokens += sample(&metrics, "vllm:prefix_cache_hits_total")?;
        }
        Ok(sum)
    }
}

fn timed_vllm(installed: &Path, port: u16, profile: Profile) -> Command {
    let speed = json!({
        "base_ms": profile.base_ms,
        "per_sequence_ms": profile.per_sequence_ms,
        "per_1k_context_ms": profile.per_1k_context_ms,
        "prefill_tokens_per_s": profile.prefill_tokens_per_s,
    });
    let sizes =
        [("CTX", profile.context), ("SLOTS", profile.slots), ("KV_TOKENS", profile.kv_tokens)];
    let mut command = Command::new(START_SCRIPT);
    command
        .arg(installed)
        .args(["vllm-timed", &port.to_string(), "--additional-config", &speed.to_string()])
        .args(["--max-num-batched-tokens", &profile.step_tokens.to_string()])
        .env("ALIAS", Options::DEFAULT_MODEL)
        .envs(sizes.map(|(name, size)| (name, size.to_string())));
    command
}

fn sample(metrics: &str, name: &str) -> anyhow::Result<f64> {
    let line = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
    let value = line.and_then(|line| line.rsplit_once(' ')?.1.parse().ok());
    value.with_context(|| format!("an engine's metrics have no {name}"))
}
