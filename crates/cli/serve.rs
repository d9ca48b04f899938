//! `tailwise serve`, and the running of a gateway that `tailwise demo` shares.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tailwise_config::{
    Auth, BackendUrl, Config, Flags, LogFormat, SloPatch, TokenizerSource, parse_address,
};
use tailwise_core::Policy;
use tailwise_gateway::{ConfigFile, Gateway, Listeners, Origin, Predecessor, log};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{self, SignalKind, signal};

/// A few threads carry any fleet; more would only take cores from an engine on the same machine.
const MOST_DEFAULT_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Latency targets, such as ttft=2s,tpot=50ms
    #[arg(long, value_name = "KEY=VALUE,...")]
    slo: Option<SloPatch>,
    /// A tokenizer.json, its folder, or a Hub id
    #[arg(long, value_name = "PATH_OR_HUB_ID", value_parser = parse_tokenizer)]
    tokenizer: Option<TokenizerSource>,
    /// slo (the default), prefix, least-requests or round-robin
    #[arg(long, value_name = "NAME")]
    policy: Option<Policy>,
    #[command(flatten)]
    process: ProcessArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Source {
    /// The config file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// An engine's address; repeat it for several
    #[arg(long, value_name = "URL")]
    backend: Vec<BackendUrl>,
}

#[derive(clap::Args)]
pub struct ProcessArgs {
    /// The API's address [default: 127.0.0.1:8099]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The address of /metrics and the admin API [default: 127.0.0.1:8098]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin_listen: Option<SocketAddr>,
    /// Where the journal and the state are kept [default: ./tailwise-data; for demo, a temporary one]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Threads that serve requests [default: one a core, up to 4]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// keys, or none: the API is open to all who can reach it, even off loopback
    #[arg(long, value_name = "KIND")]
    auth: Option<Auth>,
    /// text (the default) or json
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

impl Source {
    pub fn load(self, flags: Flags) -> anyhow::Result<(Config, Option<ConfigFile>)> {
        let Some(path) = self.config else {
            return Ok((Config::from_urls(&self.backend, &flags)?, None));
        };
        let (config, stamps) = Config::load_stamped(&path, &flags);
        Ok((config?, Some(ConfigFile { path, flags, stamps })))
    }
}

impl ProcessArgs {
    pub fn into_flags(self) -> Flags {
        let Self { listen, admin_listen, data_dir, threads, auth, log_format } = self;
        Flags { listen, admin_listen, data_dir, threads, auth, log_format, ..Flags::default() }
    }
}

fn parse_tokenizer(text: &str) -> Result<TokenizerSource, String> {
    TokenizerSource::resolve(text, Path::new(""))
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut predecessor = match Origin::find().context("cannot take over from the old process")? {
        Origin::Fresh => None,
        Origin::Upgrade(predecessor) => Some(predecessor),
        Origin::Launcher => return Ok(()),
    };
    let result = serve(args, &mut predecessor);
    if let (Err(error), Some(predecessor)) = (&result, predecessor) {
        predecessor.report_failure(format!("{error:#}"));
    }
    result
}

fn serve(args: Args, predecessor: &mut Option<Predecessor>) -> anyhow::Result<()> {
    let Args { source, slo, tokenizer, policy, process } = args;
    let (config, file) = source.load(Flags {
        slo: slo.unwrap_or_default(),
        tokenizer,
        policy,
        ..process.into_flags()
    })?;
    let runtime = runtime(config.threads)?;
    let result = runtime.block_on(async {
        let mut signals = Signals::install()?;
        let server = tokio::select! {
            server = Server::start(config, file, predecessor.as_mut()) => server?,
            () = signals.stop() => return Ok(()),
        };
        server.gateway.allow_upgrades(&server.listeners)?;
        server.run(predecessor.take(), async || signals.stop().await).await
    });
    // A download or a DNS lookup that is still blocked must not hold up the exit.
    runtime.shutdown_background();
    result
}

pub fn runtime(threads: Option<NonZeroUsize>) -> anyhow::Result<Runtime> {
    // Each request takes two descriptors, and the usual soft limit is 1,024.
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = match threads.map_or(cores.min(MOST_DEFAULT_THREADS), usize::from) {
        1 => Builder::new_current_thread(),
        threads => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(threads);
            builder
        }
    };
    builder.enable_all().build().context("cannot start the runtime")
}

pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}

pub struct Server {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    gateway: Arc<Gateway>,
    listeners: Listeners,
    hangups: unix::Signal,
    upgrades: unix::Signal,
    urls: (String, String),
}

impl Server {
    /// It can be abandoned at any point, and leaves the predecessor serving.
    pub async fn start(
        config: Config,
        file: Option<ConfigFile>,
        predecessor: Option<&mut Predecessor>,
    ) -> anyhow::Result<Self> {
        log::set_format(config.log.format);
        // From here on these wait for the gateway, instead of ending the process.
        let (hangups, upgrades) =
            (signal(SignalKind::hangup())?, signal(SignalKind::user_defined2())?);
        let listeners = Listeners::open(&config, predecessor)?;
        let (address, admin_address) = (listeners.api.local_addr()?, listeners.admin.local_addr()?);
        let url =
            |has_tls, address| format!("{}://{address}", if has_tls { "https" } else { "http" });
        let urls =
            (url(config.tls.is_some(), address), url(config.admin.tls.is_some(), admin_address));
        let gateway = Gateway::start(config, file).await?;
        Ok(Self { address, admin_address, gateway, listeners, hangups, upgrades, urls })
    }

    pub async fn run(
        self,
        predecessor: Option<Predecessor>,
        stop: impl AsyncFnMut(),
    ) -> anyhow::Result<()> {
        self.gateway.take_over(predecessor).await.context("the old process gave up the upgrade")?;
        tracing::info!(api = %self.urls.0, admin = %self.urls.1, "listening");
        tokio::spawn(obey(self.hangups, self.upgrades, self.gateway.clone()));
        let Listeners { api, admin } = self.listeners;
        Ok(self.gateway.run(api, tailwise_admin::serve(admin, self.gateway.clone()), stop).await?)
    }
}

/// The gateway runs each change as a task of its own, and logs the outcome.
async fn obey(mut hangups: unix::Signal, mut upgrades: unix::Signal, gateway: Arc<Gateway>) {
    loop {
        tokio::select! {
            Some(()) = hangups.recv() => drop(gateway.reloader().reload("SIGHUP").await),
            Some(()) = upgrades.recv() => drop(gateway.upgrade("SIGUSR2").await),
            else => return,
        }
    }
}

pub struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl Signals {
    pub fn install() -> std::io::Result<Self> {
        // With a handler, passing a file size limit is a failed write and not the process's end.
        drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn stop(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
