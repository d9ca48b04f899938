//! An emulated engine on a socket.

mod connection;
mod embeddings;
mod native;
mod routes;
mod stream;

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tailwise_core::EngineKind;
use tokio::task::JoinSet;

use crate::face::{self, Face, Identity};
use crate::job::unix_seconds;
use crate::model::{Engine, Load};
use crate::pacer::Pacer;
use crate::{InvalidProfile, Profile, Script};

const SPEEDS: RangeInclusive<f64> = 0.001..=1000.0;

#[derive(Clone, Debug)]
pub struct Options {
    pub profile: Profile,
    pub model: String,
    /// How many times faster than real time the engine's clock runs.
    pub speed: f64,
    /// Of the noise in step times.
    pub seed: u64,
    /// A chat that no rule matches gets filler.
    pub script: Script,
    /// vLLM's `--enable-prompt-tokens-details`. Without it, its usage has no cached tokens.
    pub prompt_tokens_details: bool,
}

impl Options {
    pub const DEFAULT_MODEL: &str = "emulated";

    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            model: Self::DEFAULT_MODEL.into(),
            speed: 1.0,
            seed: 0,
            script: Script::default(),
            prompt_tokens_details: true,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Profile(#[from] InvalidProfile),
    #[error("a {0} engine cannot be emulated; name a real one")]
    NoFace(EngineKind),
    #[error("the speed must be from {min} to {max}, not {0}", min = SPEEDS.start(), max = SPEEDS.end())]
    Speed(f64),
    #[error("{0:?} cannot name a model; use letters, digits and any of - _ . : / @")]
    ModelName(String),
    #[error("cannot listen on {address}")]
    Listen { address: SocketAddr, source: std::io::Error },
}

/// A running engine. Dropping it cuts every connection, as a crash would.
pub struct Emulator {
    address: SocketAddr,
    shared: Arc<SharedState>,
    tasks: JoinSet<()>,
}

/// What every connection to one engine shares.
struct SharedState {
    face: Box<dyn Face>,
    pacer: Arc<Pacer>,
    context: u32,
    script: Script,
    requests: AtomicU64,
}

impl SharedState {
    fn next_request_id(&self) -> u64 {
        self.requests.fetch_add(1, Ordering::Relaxed)
    }
}

impl Emulator {
    /// Listens on `address`, whose port may be 0, and serves on the current tokio runtime.
    pub async fn start(address: SocketAddr, options: Options) -> Result<Self, StartError> {
        let Options { profile, model, speed, seed, script, prompt_tokens_details } = options;
        if !SPEEDS.contains(&speed) {
            return Err(StartError::Speed(speed));
        }
        if model.is_empty() || !model.chars().all(|c| c.is_alphanumeric() || "-_.:/@".contains(c)) {
            return Err(StartError::ModelName(model));
        }
        let pacer = Arc::new(Pacer::new(Engine::new(profile, seed)?, speed));
        let identity = Identity { profile, model, created: unix_seconds(), prompt_tokens_details };
        let face = face::for_engine(identity).ok_or(StartError::NoFace(profile.engine))?;
        let (listener, address) =
            connection::listen(address).map_err(|source| StartError::Listen { address, source })?;

        let shared = Arc::new(SharedState {
            face,
            pacer: Arc::clone(&pacer),
            context: profile.context,
            script,
            requests: AtomicU64::new(0),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(async move { pacer.run().await });
        tasks.spawn(connection::accept_all(listener, Arc::clone(&shared)));
        Ok(Self { address, shared, tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The engine's true load, whether or not its HTTP API reports it.
    pub fn load(&self) -> Load {
        self.shared.pacer.load()
    }

    /// Like dropping it, but returns only once the port is free.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
    }
}
