//! The result file: what was measured, on what, and every request.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tailwise_core::{Endpoint, Gaps, Moment, Outcome, Record, Slo, TokenCount};
use tailwise_protocol::StreamObserver;

use crate::Spec;
use crate::additions::{self, Fingerprint};
use crate::contract::Contract;
use crate::engine_load::EngineLoad;
use crate::prompts::Prompts;
use crate::search::Search;
use crate::spec::{duration, milliseconds};

/// Version 2 added `trace_note`, `lasted`, `stops_at_plateau` and a trace's `unit`. Version 3 added
/// what requests carry besides random words, more of the contract, and the engine's load.
const VERSION: u32 = 3;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Results {
    pub(crate) version: u32,
    pub(crate) tailwise_version: String,
    pub(crate) command: Vec<String>,
    pub(crate) started_at: String,
    /// False if it was interrupted.
    pub complete: bool,
    pub spec: Spec,
    pub(crate) trace_hash: Option<String>,
    /// How the trace was understood.
    pub(crate) trace_note: Option<String>,
    pub(crate) prompts_hash: Option<String>,
    pub(crate) system: Option<Fingerprint>,
    pub(crate) extra_body: Option<Fingerprint>,
    pub(crate) targets: Vec<Contract>,
    pub(crate) searches: Vec<Search>,
    pub(crate) runs: Vec<Run>,
}

/// One repeat of one load on one target.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Run {
    pub target: String,
    pub concurrency: Option<u32>,
    pub rate: Option<f64>,
    pub repeat: u32,
    /// False if it was interrupted, or if a search ended it early for too many misses.
    pub complete: bool,
    /// The P99 of how late its sends or its timers were.
    pub generator_lag_ms: Option<f32>,
    #[serde(default)]
    pub engine_load: EngineLoad,
    pub requests: Vec<Sample>,
}

/// Its times count from `start_ms`, when it was due to be sent.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Sample {
    pub start_ms: f64,
    pub late_ms: f64,
    pub status: Option<u16>,
    pub error: Option<String>,
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub e2e_ms: f64,
    pub prompt_tokens: u32,
    pub cached_tokens: Option<u32>,
    pub output_tokens: u32,
    /// The server gave no usage.
    pub estimated: bool,
    pub gaps_total_ms: f64,
    /// The journal's buckets, each with its count.
    pub gaps: Vec<(u16, u32)>,
}

impl Results {
    pub(crate) fn new(spec: &Spec, prompts: &Prompts, command: &[String]) -> Self {
        let [system, extra_body] = prompts.additions.fingerprints();
        Self {
            version: VERSION,
            tailwise_version: env!("CARGO_PKG_VERSION").into(),
            command: additions::recordable(command),
            started_at: format!("{:.0}", jiff::Timestamp::now()),
            complete: false,
            spec: spec.clone(),
            trace_hash: prompts.trace_hash.clone(),
            trace_note: prompts.trace_note.clone(),
            prompts_hash: prompts.real.as_ref().map(|real| real.hash.clone()),
            system,
            extra_body,
            targets: Vec::new(),
            searches: Vec::new(),
            runs: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let read = || {
            let text = std::fs::read_to_string(path)?;
            let text = &*tailwise_core::without_bom(&text);
            let Versioned { version } = serde_json::from_str(text)?;
            ensure!(version <= VERSION, "it has version {version}, from a newer release; upgrade");
            Ok(serde_json::from_str(text)?)
        };
        read().with_context(|| format!("cannot read the bench result {}", path.display()))
    }

    /// Writes a temporary file and renames it, so that a crash leaves the previous version whole.
    pub(crate) fn write(&self, path: &Path) -> anyhow::Result<()> {
        let unfinished = path.with_added_extension("part");
        let written = std::fs::write(&unfinished, serde_json::to_vec(self)?)
            .and_then(|()| std::fs::rename(&unfinished, path));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Every request, with each target's runs laid end to end in time. A record's `concurrency` is
    /// its run's number of clients, and `None` in a run at a rate.
    pub fn records(&self) -> Vec<Record> {
        let of = |target: &Contract| {
            self.records_of(target, self.runs.iter().filter(|run| run.target == target.name))
        };
        self.targets.iter().flat_map(of).collect()
    }

    pub(crate) fn records_of<'a>(
        &self,
        target: &Contract,
        runs: impl IntoIterator<Item = &'a Run>,
    ) -> Vec<Record> {
        let mut blank =
            Record::new("".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, self.spec.slo.into());
        blank.backend = Some(target.name.as_str().into());
        blank.engine = target.engine_kind();
        blank.labels = Some(target.labels.clone().into());
        (blank.engine_state.slots, blank.engine_state.kv_tokens) = (target.slots, target.kv_tokens);
        blank.engine_state.context = target.context;
        let mut records: Vec<Record> = Vec::new();
        for run in runs {
            let from = records.len();
            blank.concurrency = run.concurrency;
            records.extend(run.requests.iter().map(|sample| sample.to_record(&blank)));
            if let Some(first) = records.get_mut(from) {
                first.engine_state.kv_usage = run.engine_load.kv_usage_peak;
                first.engine_state.preemptions = run.engine_load.preemptions;
            }
            let ends = records[from..].iter().map(|record| record.arrived_at + record.e2e);
            blank.arrived_at = ends.max().unwrap_or(blank.arrived_at);
        }
        records
    }
}

impl Sample {
    pub fn observe(&mut self, stream: &StreamObserver, e2e: Duration) {
        let usage = stream.usage;
        self.estimated = usage.prompt.is_none() || usage.output.is_none();
        self.prompt_tokens = usage.prompt.unwrap_or(self.prompt_tokens);
        self.output_tokens = usage.output.unwrap_or(stream.token_chunks());
        self.cached_tokens = usage.cached;
        self.ttft_ms = stream.first_token.map(|at| milliseconds(at.since(Moment::ORIGIN)));
        let later_tokens = self.output_tokens.saturating_sub(1);
        self.tpot_ms =
            stream.decode_time().and_then(|time| time.checked_div(later_tokens)).map(milliseconds);
        self.e2e_ms = milliseconds(e2e);
        self.gaps_total_ms = milliseconds(stream.gaps.total());
        self.gaps = stream.gaps.buckets().into();
    }

    pub fn misses(&self, slo: Slo) -> bool {
        let blank = Record::new("".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, slo);
        self.to_record(&blank).verdict == tailwise_core::Verdict::Missed
    }

    /// Every failure is a miss, whoever's fault it is.
    fn to_record(&self, blank: &Record) -> Record {
        let count = |tokens| Some(TokenCount { tokens, estimated: self.estimated });
        let mut record = Record {
            arrived_at: blank.arrived_at + duration(self.start_ms),
            streamed: true,
            outcome: match self.status {
                _ if self.error.is_none() => Outcome::Ok,
                Some(429 | 503) => Outcome::Rejected,
                _ => Outcome::Error,
            },
            dispatched_after: Some(duration(self.late_ms)),
            ttft: self.ttft_ms.map(duration),
            tpot: self.tpot_ms.map(duration),
            gaps: Gaps::from_parts(self.gaps.clone(), duration(self.gaps_total_ms))
                .unwrap_or_default(),
            e2e: duration(self.e2e_ms),
            prompt_tokens: count(self.prompt_tokens),
            cached_tokens: self.cached_tokens,
            output_tokens: count(self.output_tokens),
            ..blank.clone()
        };
        record.verdict = record.slo.judge(&record);
        record
    }
}
