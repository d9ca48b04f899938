//! What is computed from the journal. Each kind is built one at a time, and seldom enough that a
//! wall of dashboards costs the gateway little.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tailwise_analysis::experiment::{Evidence, ExperimentReport, Question};
use tailwise_analysis::{Error, Overview};
use tailwise_gateway::Gateway;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::Log;
use tokio::sync::Mutex;

/// A result is reused for this many times as long as it took to build.
const REST: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(30);
/// Unasked, experiments are judged at most this often, and for a hundredth of the time.
const JUDGING_PERIOD: Duration = Duration::from_secs(1);
const JUDGING_REST: u32 = 100;
pub(crate) const WINDOWS: [(&str, Duration); 4] = [
    ("5m", Duration::from_mins(5)),
    ("15m", Duration::from_mins(15)),
    ("1h", Duration::from_hours(1)),
    ("24h", Duration::from_hours(24)),
];

#[derive(Default)]
pub(crate) struct Figures {
    overviews: Arc<Mutex<[Option<Kept>; WINDOWS.len()]>>,
    experiments: Arc<Mutex<BTreeMap<Arc<str>, Followed>>>,
}

struct Kept {
    value: Value,
    until: Instant,
}

/// Only what is new in the journal is read for it.
struct Followed {
    evidence: Evidence,
    question: Question,
    /// With what it was asked, so that a stop or a new `may_differ` shows at once.
    report: Option<(String, Kept)>,
}

impl Figures {
    pub async fn overview(&self, gateway: Arc<Gateway>, window: usize) -> Result<Value, ApiError> {
        let mut overviews = self.overviews.clone().lock_owned().await;
        off_thread(move || {
            let build = || {
                Ok(json!(Overview::build(
                    &gateway.data_dir(),
                    SystemTime::now(),
                    WINDOWS[window].1
                )?))
            };
            let kept = Kept::or_built(overviews[window].take(), build)?;
            let mut overview = overviews[window].insert(kept).value.clone();
            overview["queued"] = gateway.queued().into();
            Ok(overview)
        })
        .await
    }

    /// So that a verdict is stored with its epoch even if nobody looks while its records last.
    pub async fn keep_judging(&self, gateway: Arc<Gateway>) {
        loop {
            let began = Instant::now();
            // Whoever asks for a report is told of the error.
            let _ = self.experiments(gateway.clone()).await;
            tokio::time::sleep(
                (began.elapsed() * JUDGING_REST).clamp(JUDGING_PERIOD, LONGEST_REST),
            )
            .await;
        }
    }

    pub async fn experiments(&self, gateway: Arc<Gateway>) -> Result<Vec<Value>, ApiError> {
        let mut followed = self.experiments.clone().lock_owned().await;
        off_thread(move || {
            let (data_dir, mut reports) = (gateway.data_dir(), Vec::new());
            let mut ended = std::mem::take(&mut *followed);
            for (spec, log) in gateway.experiments() {
                let Some(epoch) = log.latest_comparison() else { continue };
                let is_same = |it: &Followed| it.evidence.epoch.number == epoch.number;
                let same =
                    ended.extract_if(.., |name, it| *name == spec.name && is_same(it)).next();
                let (mut evidence, report) = match same {
                    Some((_, Followed { evidence, report, .. })) => (evidence, report),
                    None => (Evidence::new(&spec.name, epoch.clone()), None),
                };
                evidence.epoch = epoch.clone();
                let configured = Question { metric: spec.metric, margin: spec.margin };
                let question = epoch.question.unwrap_or(configured);
                let asked = json!([epoch.may_differ, log.stopped]).to_string();
                let kept = report.filter(|it| it.0 == asked).map(|(_, kept)| kept);
                let kept = Kept::or_built(kept, || {
                    let mut report = json!(judge(&mut evidence, question, &log, &data_dir)?);
                    report["model"] = spec.model.as_str().into();
                    Ok(report)
                })?;
                reports.push(kept.value.clone());
                let report = Some((asked, kept));
                followed.insert(spec.name.clone(), Followed { evidence, question, report });
            }
            for Followed { mut evidence, question, .. } in ended.into_values() {
                judge(&mut evidence, question, &Log::default(), &data_dir)?;
            }
            Ok(reports)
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

impl Kept {
    fn or_built(
        kept: Option<Self>,
        build: impl FnOnce() -> Result<Value, Error>,
    ) -> Result<Self, Error> {
        let began = Instant::now();
        if let Some(kept) = kept.filter(|it| it.until > began) {
            return Ok(kept);
        }
        let value = build()?;
        Ok(Self { value, until: Instant::now() + (began.elapsed() * REST).min(LONGEST_REST) })
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, ApiError> {
    let failed = |cause: String| ErrorCode::Overloaded.because(format!("no figures: {cause}"));
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|it| failed(it.to_string()))?.map_err(|it| failed(it.to_string()))
}
