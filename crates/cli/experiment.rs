//! `tailwise experiment`

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Context;
use tailwise_analysis::Finding;
use tailwise_analysis::experiment::{Evidence, Question};
use tailwise_config::{Config, Experiment, Flags};
use tailwise_core::Metric;
use tailwise_store::state::{Epoch, State};

use crate::report::PageFormat;

const DEFAULT_QUESTION: Question = Question { metric: Metric::SloAttainment, margin: 0.01 };

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print which arm won, and each arm's figures
    Report(ReportArgs),
}

#[derive(clap::Args)]
pub struct ReportArgs {
    /// As in [experiments.NAME]
    name: String,
    /// The gateway's config file
    #[arg(long, value_name = "FILE", required_unless_present = "data_dir")]
    config: Option<PathBuf>,
    /// The gateway's data folder, if it is not the config's
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// An earlier epoch [default: the latest that compared arms]
    #[arg(long, value_name = "N")]
    epoch: Option<u32>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "table")]
    format: PageFormat,
}

pub fn run(Command::Report(args): Command) -> anyhow::Result<()> {
    let config = args.config.map(|path| Config::load(&path, &Flags::default())).transpose()?;
    let data_dir = args.data_dir.or_else(|| Some(config.as_ref()?.data_dir.clone()));
    let data_dir = data_dir.context("give --config or --data-dir")?;
    let (name, folder) = (&args.name, data_dir.display());
    let spec = config.iter().flat_map(|it| &it.experiments).find(|it| *it.name == *name);
    let mut logs = State::at(&data_dir).experiments()?;
    if let Some((spec, log)) = spec.zip(logs.get_mut(name)) {
        log.stopped.retain(|arm, _| spec.arms[1..].iter().any(|it| *it.name == *arm));
    }
    let found = logs.get(name).and_then(|log| Some((log, log.latest_comparison()?)));
    let (log, latest) = found.with_context(|| {
        format!(
            "{name:?} has not run in {folder}, which has {:?}; start the gateway, or give its --data-dir",
            logs.keys()
        )
    })?;
    let wanted = args.epoch.unwrap_or(latest.number);
    let epoch = log.epochs.iter().find(|it| it.number == wanted).with_context(|| {
        format!("the epochs that are kept are {} to {}", log.epochs[0].number, log.epoch())
    })?;

    let mut evidence = Evidence::new(name, epoch.clone());
    evidence.read(&data_dir)?;
    let question =
        spec.map_or(DEFAULT_QUESTION, |it| Question { metric: it.metric, margin: it.margin });
    let mut report = evidence.report(question, log, SystemTime::now());
    report.findings.extend(match spec.zip(config.as_ref()) {
        Some((spec, config)) => outdated(spec, config, epoch),
        None => Some(ended()),
    });
    report.findings.extend(config.and_then(|it| it.cluster).map(|_| one_replica()));
    args.format.print(&report, report.to_page())
}

fn ended() -> Finding {
    Finding {
        kind: "ended",
        text: "No config was given that has this experiment, so SLO attainment decides.".into(),
        evidence: "For another metric, pass a config that has its table.".into(),
    }
}

fn one_replica() -> Finding {
    Finding {
        kind: "one_replica",
        text: "These are the requests of one replica.".into(),
        evidence: "Its share is a fair sample. Keep to one replica's verdict, as picking among \
            several makes a false winner likelier."
            .into(),
    }
}

fn outdated(spec: &Experiment, config: &Config, epoch: &Epoch) -> Option<Finding> {
    (spec.design(config) != epoch.design).then(|| Finding {
        kind: "other_design",
        text: "This epoch had other arms, shares or tenants than the config has now.".into(),
        evidence: "Its verdict is about the arms that are shown here.".into(),
    })
}
