//! What a report is of: its period, its filters and the SLO that applied.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use tailwise_store::journal::{Sums, Targets};
use utoipa::ToSchema;

use crate::Selection;
use crate::missing::rfc_3339;
use crate::reading::Read;

/// Times are in RFC 3339.
#[derive(Clone, Debug, Default, PartialEq, Serialize, ToSchema)]
pub struct Scope {
    /// As they were asked for.
    pub since: Option<String>,
    pub until: Option<String>,
    pub first_arrival: Option<String>,
    pub last_finish: Option<String>,
    pub filters: BTreeMap<String, Vec<String>>,
    /// Each one that applied to a request, up to eight.
    pub slos: Vec<AppliedSlo>,
    /// Percentiles may then be 0.8% off, or null.
    pub from_rollups: bool,
    /// Set if curves, and the findings about backends and misses, are of only so many requests.
    pub curves_of_newest: Option<u64>,
}

/// A target that is null is off.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct AppliedSlo {
    pub ttft_ms: Option<f64>,
    pub ttft_per_1k_tokens_ms: f64,
    pub tpot_ms: Option<f64>,
    pub e2e_ms: Option<f64>,
    pub percentile: f64,
}

impl Scope {
    pub(crate) fn new(selection: &Selection, read: &Read, total: &Sums, in_curves: u64) -> Self {
        let filters = selection.filters.iter();
        let time = |age: Duration| UNIX_EPOCH.checked_add(age).map(rfc_3339);
        Self {
            since: selection.period.since.map(rfc_3339),
            until: selection.period.until.map(rfc_3339),
            first_arrival: total.window.and_then(|(first, _)| time(first)),
            last_finish: total.window.and_then(|(_, last)| time(last)),
            filters: filters.map(|(key, names)| (key.as_str().into(), names.clone())).collect(),
            slos: total.targets.iter().map(AppliedSlo::of).collect(),
            from_rollups: read.used_rollups,
            curves_of_newest: (in_curves < total.requests()).then_some(in_curves),
        }
    }
}

impl AppliedSlo {
    fn of(targets: &Targets) -> Self {
        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        Self {
            ttft_ms: targets.ttft.map(ms),
            ttft_per_1k_tokens_ms: ms(targets.ttft_per_1k_tokens),
            tpot_ms: targets.tpot.map(ms),
            e2e_ms: targets.e2e.map(ms),
            percentile: targets.percentile,
        }
    }
}
