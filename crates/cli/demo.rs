//! `tailwise demo`

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use tailwise_analysis::{Key, Report, Selection, in_context};
use tailwise_config::{Config, Flags};
use tailwise_emulator::{Emulator, Options, Profile};
use tailwise_store::journal::Period;
use tailwise_store::state::{AddedBackend, State};
use tailwise_workload::ChatLoad;
use tempfile::TempDir;

use crate::admin::{dashboard_link, url_of};
use crate::serve::{ProcessArgs, Server, Signals, reachable, runtime};

const MODEL: &str = Options::DEFAULT_MODEL;
/// Each tenant of `demo.toml`, with its model and its conversations a second.
const TRAFFIC: [(&str, &str, f64); 3] =
    [("chat", "emulated-chat", 3.0), ("search", MODEL, 1.0), ("nightly", MODEL, 0.5)];
const MAX_CONVERSATIONS: usize = 200;
const REFRESH: Duration = Duration::from_secs(5);
const WINDOW: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    process: ProcessArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut flags = args.process.into_flags();
    let temporary = flags.data_dir.is_none().then(|| TempDir::with_prefix("tailwise-demo-"));
    let temporary = temporary.transpose().context("cannot make a folder; give --data-dir")?;
    flags.data_dir = flags.data_dir.or(temporary.as_ref().map(|folder| folder.path().join("data")));
    runtime(flags.threads)?.block_on(async {
        let mut signals = Signals::install()?;
        let (_engines, mut config) = start_fleet(&flags).await?;
        if temporary.is_none() {
            let added = State::at(&config.data_dir).all::<AddedBackend>()?;
            anyhow::ensure!(
                added.is_empty(),
                "this data folder has added backends, which the demo would serve to anyone; \
                 name another, or leave out --data-dir"
            );
            // The folder may be one that the user named, whose records the demo must not delete.
            (config.journal.max_age, config.journal.max_size) = (Duration::MAX, u64::MAX);
        }
        let data_dir = config.data_dir.clone();
        let server = Server::start(config, None, None).await?;
        // In a folder that the user named, the token may belong to a real gateway.
        let token = State::at(&data_dir).admin_token()?.filter(|_| temporary.is_some());
        introduce(&server, &data_dir, token.as_deref());
        let load =
            |(seed, (tenant, model, conversations_per_second)): (_, (_, &str, _))| ChatLoad {
                target: reachable(server.address),
                model: model.into(),
                api_key: Some(format!("demo-{tenant}")),
                conversations_per_second,
                max_conversations: MAX_CONVERSATIONS,
                seed,
            };
        let loads =
            (0..).zip(TRAFFIC).map(|traffic| tokio::spawn(load(traffic).run()).abort_handle());
        let tasks: Vec<_> =
            loads.chain([tokio::spawn(show_figures(data_dir)).abort_handle()]).collect();
        let stop = async || {
            signals.stop().await;
            tasks.iter().for_each(|task| task.abort());
        };
        server.run(None, stop).await
    })
}

/// The gateway is told the engines' addresses and cards, and nothing of their speed.
async fn start_fleet(flags: &Flags) -> anyhow::Result<(Vec<Emulator>, Config)> {
    let profiles = Profile::fleet("mixed")?;
    let (mut engines, mut text) = (Vec::new(), include_str!("demo.toml").to_owned());
    for profile in profiles {
        let engine =
            Emulator::start((Ipv4Addr::LOCALHOST, 0).into(), Options::new(profile)).await?;
        // The journal may outlive the demo, so its records are labelled as emulated.
        text += &format!(
            "[backends.emulated-{}]\nurl = \"http://{}\"\nlabels.gpu = \"{}\"\n",
            profile.name,
            engine.address(),
            profile.name.rsplit('-').next().unwrap_or_default()
        );
        engines.push(engine);
    }
    Ok((engines, Config::from_text(&text, flags)?))
}

fn introduce(server: &Server, data_dir: &std::path::Path, token: Option<&str>) {
    let _ = writeln!(
        std::io::stdout(),
        "\nTailwise is routing chat traffic over six unlike engines. The engines are emulated:\n\
         their timing is modelled and their text is filler. Send a request of your own:\n\n  \
         curl -N http://{}/v1/chat/completions -H 'content-type: application/json' \
         -d '{{\"model\":\"{MODEL}\",\"stream\":true,\"max_tokens\":20,\
         \"messages\":[{{\"role\":\"user\",\"content\":\"Hello\"}}]}}'\n\n\
         Dashboard:  {dashboard}\n\
         Metrics:    http://{admin}/metrics\n\
         Report:     tailwise report --by backend --data-dir {data_dir:?}\n\
         Ctrl-C stops it.",
        reachable(server.address),
        admin = server.admin_address,
        dashboard = dashboard_link(&url_of(server.admin_address, false), token),
    );
}

/// One line at a time, so that the introduction stays on the screen.
async fn show_figures(data_dir: PathBuf) {
    let started = SystemTime::now();
    let mut wait = REFRESH / 2;
    loop {
        tokio::time::sleep(std::mem::replace(&mut wait, REFRESH)).await;
        let period = Period { since: Some(started.max(SystemTime::now() - WINDOW)), until: None };
        let selection =
            Selection { data_dirs: vec![data_dir.clone()], period, ..Selection::default() };
        let report =
            tokio::task::spawn_blocking(move || Report::build(&selection, &[Key::Backend]));
        match report.await {
            Ok(Ok(report)) => drop(writeln!(std::io::stdout(), "{}", summarise(&report))),
            Ok(Err(error)) => tracing::warn!(%error, "no figures"),
            Err(_) => return,
        }
    }
}

fn summarise(report: &Report) -> String {
    let total = &report.total;
    let whole = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.0}"));
    let share = |row: &tailwise_analysis::Row| {
        Some(format!("{} {}", row.key(Key::Backend)?.trim_start_matches("emulated-"), row.requests))
    };
    format!(
        "\nemulated, last minute: {} requests, {}% in SLO, {}% cached\n  {}\n  {}",
        total.requests,
        whole(total.slo_attainment.map(|share| (share * 100.0).floor())),
        whole(total.cache_hit_rate.map(|share| share * 100.0)),
        in_context(total),
        report.groups.iter().filter_map(share).collect::<Vec<_>>().join(", "),
    )
}
