//! What is computed from the journal. Each kind is built one at a time, and seldom enough that a
//! wall of dashboards costs the gateway little.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tailwise_analysis::experiment::{Evidence, Question};
use tailwise_analysis::{Error, Overview};
use tailwise_gateway::Gateway;
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::sync::Mutex;

/// A result is reused for this many times as long as it took to build.
const REST: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(30);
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
    /// With what it was asked, so that a stop or a new metric shows at once.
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

    pub async fn experiments(&self, gateway: Arc<Gateway>) -> Result<Vec<Value>, ApiError> {
        let mut followed = self.experiments.clone().lock_owned().await;
        off_thread(move || {
            let (running, mut reports) = (gateway.experiments(), Vec::new());
            followed.retain(|name, _| running.iter().any(|(spec, _)| spec.name == *name));
            for (spec, log) in running {
                let Some(epoch) = log.latest_comparison() else { continue };
                let is_same = |it: &Followed| it.evidence.epoch.number == epoch.number;
                let (mut evidence, report) = match followed.remove(&spec.name).filter(is_same) {
                    Some(Followed { evidence, report }) => (evidence, report),
                    None => (Evidence::new(&spec.name, epoch.clone()), None),
                };
                evidence.epoch = epoch.clone();
                let question = Question { metric: spec.metric, margin: spec.margin };
                let asked = json!([question, log.stopped]).to_string();
                let kept = report.filter(|it| it.0 == asked).map(|(_, kept)| kept);
                let kept = Kept::or_built(kept, || {
                    evidence.read(&gateway.data_dir())?;
                    let mut report = json!(evidence.report(question, &log, SystemTime::now()));
                    report["model"] = spec.model.as_str().into();
                    Ok(report)
                })?;
                reports.push(kept.value.clone());
                followed
                    .insert(spec.name.clone(), Followed { evidence, report: Some((asked, kept)) });
            }
            Ok(reports)
        })
        .await
    }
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
