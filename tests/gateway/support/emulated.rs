use std::net::Ipv4Addr;

use tailwise_emulator::{Emulator, Options, Profile};
use tokio::runtime::{Builder, Runtime};

use super::{Gateway, MODEL, Setup};

/// Emulated engines, named `e0`, `e1` and so on.
pub struct Emulated {
    pub engines: Vec<Emulator>,
    runtime: Runtime,
}

impl Emulated {
    /// Each engine is a profile and how many times faster than real time it runs.
    pub fn start(profiles: &[(&str, f64)]) -> Self {
        Self::of(profiles.iter().map(|(name, speed)| (name.parse().unwrap(), *speed)))
    }

    pub fn of(profiles: impl IntoIterator<Item = (Profile, f64)>) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let start = |(profile, speed)| {
            let options = Options { model: MODEL.into(), speed, ..Options::new(profile) };
            runtime.block_on(Emulator::start((Ipv4Addr::LOCALHOST, 0).into(), options)).unwrap()
        };
        Self { engines: profiles.into_iter().map(start).collect(), runtime }
    }

    pub fn gateway(&self, flags: &str) -> Gateway {
        let url = |(index, engine): (usize, &Emulator)| {
            format!("backends.e{index}.url = \"http://{}\"\n", engine.address())
        };
        let config: String = self.engines.iter().enumerate().map(url).collect();
        Setup { flags, ..Setup::new(&[], &config) }.start()
    }

    pub fn crash_last(&mut self) {
        self.runtime.block_on(self.engines.pop().unwrap().stop());
    }
}
