//! What is computed from the journal. Each kind is built one at a time, and seldom enough that a
//! wall of dashboards costs the gateway little.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::json;
use tailwise_analysis::experiment::{Evidence, ExperimentReport, Question};
use tailwise_analysis::{Curve, Error, Key, Report, Selection};
use tailwise_gateway::Gateway;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::journal::Period;
use tailwise_store::state::Log;
use tokio::sync::Mutex;
use utoipa::ToSchema;

use crate::reply::off_thread;

/// A result is reused for this many times as long as it took to build, up to a limit.
const REUSE_FACTOR: u32 = 20;
const LONGEST_REUSE: Duration = Duration::from_secs(30);
/// Unasked, experiments are judged at most this often, and for a hundredth of the time.
const JUDGING_PERIOD: Duration = Duration::from_secs(1);
const JUDGING_PAUSE_FACTOR: u32 = 100;
/// Long enough to include a peak, and short enough for the traffic to be like the present one.
const CURVES_PERIOD: Duration = Duration::from_hours(1);
const CURVES_MAX_RECORDS: u32 = 50_000;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, ToSchema)]
pub(crate) enum Window {
    #[default]
    #[serde(rename = "5m")]
    FiveMinutes,
    #[serde(rename = "15m")]
    FifteenMinutes,
    #[serde(rename = "1h")]
    Hour,
    #[serde(rename = "24h")]
    Day,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Overview {
    #[serde(flatten)]
    traffic: tailwise_analysis::Traffic,
    /// The requests that wait for a backend now.
    queued: usize,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Experiment {
    #[serde(flatten)]
    pub report: ExperimentReport,
    model: String,
}

#[derive(Default)]
pub(crate) struct Figures {
    traffic: Arc<Mutex<BTreeMap<Window, Cached<tailwise_analysis::Traffic>>>>,
    curves: Arc<Mutex<Option<Cached<Curves>>>>,
    experiments: Arc<Mutex<BTreeMap<Arc<str>, Followed>>>,
}

type Curves = Arc<[Curve]>;

struct Cached<T> {
    value: T,
    until: Instant,
}

/// Only what is new in the journal is read for it.
struct Followed {
    evidence: Evidence,
    question: Question,
    /// With what it was asked, so that a stop or a new `may_differ` shows at once.
    report: Option<(String, Cached<ExperimentReport>)>,
}

impl Window {
    fn duration(self) -> Duration {
        match self {
            Self::FiveMinutes => Duration::from_mins(5),
            Self::FifteenMinutes => Duration::from_mins(15),
            Self::Hour => Duration::from_hours(1),
            Self::Day => Duration::from_hours(24),
        }
    }
}

impl Figures {
    pub async fn overview(
        &self,
        gateway: Arc<Gateway>,
        window: Window,
    ) -> Result<Overview, ApiError> {
        let mut by_window = self.traffic.clone().lock_owned().await;
        from_journal(move || {
            let cached = Cached::or_built(by_window.remove(&window), || {
                tailwise_analysis::Traffic::build(
                    &gateway.data_dir(),
                    SystemTime::now(),
                    window.duration(),
                )
            })?;
            let traffic = cached.value.clone();
            by_window.insert(window, cached);
            Ok(Overview { traffic, queued: gateway.status().queued() })
        })
        .await
    }

    pub async fn curves(&self, gateway: Arc<Gateway>) -> Result<Curves, ApiError> {
        let mut kept = self.curves.clone().lock_owned().await;
        from_journal(move || {
            let selection = Selection {
                data_dirs: vec![gateway.data_dir()],
                period: Period { since: SystemTime::now().checked_sub(CURVES_PERIOD), until: None },
                newest: Some(CURVES_MAX_RECORDS),
                ..Selection::default()
            };
            let build = || Ok(Report::build(&selection, &[Key::Backend])?.curves.into());
            let cached = Cached::or_built(kept.take(), build)?;
            Ok(kept.insert(cached).value.clone())
        })
        .await
    }

    /// So that a verdict is stored with its epoch even if nobody looks while its records last.
    pub async fn keep_judging(&self, gateway: Arc<Gateway>) {
        loop {
            let began = Instant::now();
            // Whoever asks for a report is told of the error.
            let _ = self.experiments(gateway.clone()).await;
            let pause = began.elapsed() * JUDGING_PAUSE_FACTOR;
            tokio::time::sleep(pause.clamp(JUDGING_PERIOD, LONGEST_REUSE)).await;
        }
    }

    pub async fn experiments(&self, gateway: Arc<Gateway>) -> Result<Vec<Experiment>, ApiError> {
        let mut followed = self.experiments.clone().lock_owned().await;
        from_journal(move || {
            let (data_dir, mut experiments) = (gateway.data_dir(), Vec::new());
            let mut ended = std::mem::take(&mut *followed);
            for (spec, log) in gateway.experiments().in_force() {
                let Some(epoch) = log.latest_comparison() else { continue };
                let is_same = |name: &Arc<str>, earlier: &mut Followed| {
                    *name == spec.name && earlier.evidence.epoch.number == epoch.number
                };
                let (mut evidence, report) = match ended.extract_if(.., is_same).next() {
                    Some((_, Followed { evidence, report, .. })) => (evidence, report),
                    None => (Evidence::new(&spec.name, epoch.clone()), None),
                };
                evidence.epoch = epoch.clone();
                let configured = Question { metric: spec.metric, margin: spec.margin };
                let question = epoch.question.unwrap_or(configured);
                let asked = json!([epoch.may_differ, log.stopped, log.rollout]).to_string();
                let cached =
                    report.filter(|(before, _)| *before == asked).map(|(_, cached)| cached);
                let cached =
                    Cached::or_built(cached, || judge(&mut evidence, question, &log, &data_dir))?;
                experiments
                    .push(Experiment { report: cached.value.clone(), model: spec.model.clone() });
                let report = Some((asked, cached));
                followed.insert(spec.name.clone(), Followed { evidence, question, report });
            }
            // Their last records may change the verdict that is stored.
            for Followed { mut evidence, question, .. } in ended.into_values() {
                judge(&mut evidence, question, &Log::default(), &data_dir)?;
            }
            Ok(experiments)
        })
        .await
    }
}

fn judge(
    evidence: &mut Evidence,
    question: Question,
    log: &Log,
    data_dir: &Path,
) -> Result<ExperimentReport, Error> {
    evidence.read(data_dir)?;
    let mut report = evidence.report(question, log, SystemTime::now());
    // The gateway logs it when its state cannot be written, and the next call tries again.
    let _ = report.keep_verdict(data_dir);
    report.recall_verdict(data_dir)?;
    Ok(report)
}

impl<T> Cached<T> {
    fn or_built(
        cached: Option<Self>,
        build: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Self, Error> {
        let began = Instant::now();
        if let Some(cached) = cached.filter(|cached| cached.until > began) {
            return Ok(cached);
        }
        let value = build()?;
        Ok(Self {
            value,
            until: Instant::now() + (began.elapsed() * REUSE_FACTOR).min(LONGEST_REUSE),
        })
    }
}

async fn from_journal<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, ApiError> {
    off_thread(work)
        .await?
        .map_err(|error| ErrorCode::Internal.because(format!("no figures: {error}")))
}
