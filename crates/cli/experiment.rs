//! `tailwise experiment`, and the commands of `tailwise admin` that move an experiment's traffic

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use tailwise_analysis::Finding;
use tailwise_analysis::experiment::{Evidence, Question};
use tailwise_config::{Config, Experiment, Flags};
use tailwise_core::Metric;
use tailwise_store::state::{Epoch, Log, State};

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
    /// The gateway's data folder, if it is not the config's; those of several replicas are merged
    #[arg(long, value_name = "DIR", num_args = 1..)]
    data_dir: Vec<PathBuf>,
    /// An earlier epoch, by its number in the first folder [default: the latest that compared arms]
    #[arg(long, value_name = "N")]
    epoch: Option<u32>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "table")]
    format: PageFormat,
}

#[derive(clap::Subcommand)]
pub enum Rollout {
    /// Give an arm a share of an experiment's traffic, and the control the rest
    Ramp {
        experiment: String,
        arm: String,
        /// A share such as 0.25, or rising ones such as 0.25,0.5,1
        #[arg(required = true, value_delimiter = ',')]
        shares: Vec<f64>,
        /// The least time between several shares, such as 30m
        #[arg(long, value_name = "TIME")]
        every: Option<String>,
    },
    /// Give an arm all the traffic
    Promote { experiment: String, arm: String },
    /// Give the control all the traffic
    Rollback { experiment: String },
    /// Go by the config's shares again, or let an ended experiment's losers back into their pool
    ResetArms { experiment: String },
}

impl Rollout {
    /// `send` takes a method, the parts of a path below `/api`, and a body.
    pub fn send<T>(self, send: impl Fn(&'static str, &[&str], &str) -> T) -> T {
        match self {
            Self::Ramp { experiment, arm, shares, every } => {
                let body = serde_json::json!({"steps": shares, "every": every}).to_string();
                send("POST", &["experiments", &experiment, "arms", &arm, "ramp"], &body)
            }
            Self::Promote { experiment, arm } => {
                send("POST", &["experiments", &experiment, "arms", &arm, "promote"], "")
            }
            Self::Rollback { experiment } => {
                send("POST", &["experiments", &experiment, "rollback"], "")
            }
            Self::ResetArms { experiment } => {
                send("DELETE", &["experiments", &experiment, "rollout"], "")
            }
        }
    }
}

pub fn run(Command::Report(args): Command) -> anyhow::Result<()> {
    let config = args.config.map(|path| Config::load(&path, &Flags::default())).transpose()?;
    let (name, mut folders, mut seen) = (&args.name, args.data_dir, HashSet::new());
    folders.retain(|folder| seen.insert(folder.canonicalize().unwrap_or_else(|_| folder.clone())));
    let data_dir = folders.first().or(config.as_ref().map(|config| &config.data_dir));
    let data_dir = data_dir.context("give --config or --data-dir")?;
    let spec = config.iter().flat_map(|it| &it.experiments).find(|it| *it.name == *name);
    let mut log = log_in(data_dir, name)?;
    if let Some(spec) = spec {
        log.stopped.retain(|arm, _| spec.arms[1..].iter().any(|it| *it.name == *arm));
        log.ignore_ramp_unless_for(&spec.shares());
    }
    let epoch = match args.epoch {
        Some(number) => log.epochs.iter().find(|epoch| epoch.number == number),
        None => log.latest_comparison(),
    };
    let epoch = epoch.with_context(|| {
        format!("the epochs that are kept are {} to {}", log.epochs[0].number, log.epoch())
    })?;

    let (mut evidence, mut findings) = (read(name, epoch, data_dir)?, Vec::new());
    for folder in folders.iter().skip(1) {
        match log_in(folder, name)?.counterpart(epoch, &log) {
            Some(same) => evidence.merge(read(name, same, folder)?),
            None => findings.push(replica_left_out(folder)),
        }
    }
    let configured = spec.map(|spec| Question { metric: spec.metric, margin: spec.margin });
    let question = epoch.question.or(configured);
    let mut report = evidence.report(question.unwrap_or(DEFAULT_QUESTION), &log, SystemTime::now());
    if let Err(error) = report.keep_verdict(data_dir) {
        eprintln!("warning: the verdict could not be stored with its epoch: {error}");
    }
    report.recall_verdict(data_dir)?;
    findings.extend(question.is_none().then(metric_unknown));
    findings
        .extend(spec.zip(config.as_ref()).and_then(|(spec, config)| outdated(spec, config, epoch)));
    let has_replicas = config.as_ref().is_some_and(|config| config.cluster.is_some());
    findings.extend((has_replicas && report.journals == 1).then(one_replica));
    report.findings.extend(findings);
    args.format.print(&report, report.to_page())
}

/// It has at least one epoch.
fn log_in(data_dir: &Path, name: &str) -> anyhow::Result<Log> {
    let mut logs = State::at(data_dir).experiments()?;
    logs.remove(name).filter(|log| !log.epochs.is_empty()).with_context(|| {
        format!(
            "{name:?} has not run in {}, which has {:?}; start the gateway, or give its --data-dir",
            data_dir.display(),
            logs.keys()
        )
    })
}

fn read(name: &str, epoch: &Epoch, data_dir: &Path) -> anyhow::Result<Evidence> {
    let mut evidence = Evidence::new(name, epoch.clone());
    evidence.read(data_dir)?;
    Ok(evidence)
}

fn metric_unknown() -> Finding {
    Finding {
        kind: "ended",
        text: "The release that ran this epoch stored no metric, so SLO attainment decides.".into(),
        evidence: "For another metric, pass a config that has its table.".into(),
    }
}

fn one_replica() -> Finding {
    Finding {
        kind: "one_replica",
        text: "These are the requests of one replica.".into(),
        evidence: "Give every replica's folder to --data-dir. Picking among their own verdicts \
            makes a false winner likelier."
            .into(),
    }
}

fn replica_left_out(folder: &Path) -> Finding {
    Finding {
        kind: "replica_left_out",
        text: format!("The requests in {} are left out.", folder.display()),
        evidence: "During this epoch it had none with the same arms, shares, settings and metric."
            .into(),
    }
}

fn outdated(spec: &Experiment, config: &Config, epoch: &Epoch) -> Option<Finding> {
    (spec.design(config) != epoch.design && spec.layout(config) != epoch.layout).then(|| Finding {
        kind: "other_design",
        text: "This epoch had other arms or tenants than the config has now.".into(),
        evidence: "Its verdict is about the arms that are shown here.".into(),
    })
}
