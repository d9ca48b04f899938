//! What a journal lacks of the period that was asked for.

use std::time::SystemTime;

use jiff::Timestamp;
use serde::Serialize;
use tailwise_store::journal::{Cause, Cut, Grain, Loss};
use utoipa::ToSchema;

use crate::Finding;

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct Missing {
    cause: &'static str,
    /// When the first and the last of those requests arrived, which may be outside the period.
    from: Option<String>,
    until: String,
    /// How many requests are missing, over all models and tenants.
    requests: Option<u64>,
    #[serde(skip)]
    why: &'static str,
}

impl Missing {
    /// One for each cause.
    pub(crate) fn of(losses: impl IntoIterator<Item = Loss>) -> Vec<Self> {
        let mut merged: Vec<Loss> = Vec::new();
        for loss in losses {
            match merged.iter_mut().find(|earlier| earlier.cause == loss.cause) {
                Some(same) => *same = same.with(loss),
                None => merged.push(loss),
            }
        }
        let describe = |Loss { cause, from, until, requests }| Self {
            cause: cause.as_str(),
            from: from.map(rfc_3339),
            until: rfc_3339(until),
            requests,
            why: match cause {
                Cause::MaxAge => "were deleted, as they were older than journal.max_age",
                Cause::MaxSize => "were deleted to keep within journal.max_size",
                Cause::Retention => "were deleted for journal.max_age or journal.max_size",
                Cause::Dropped => "were dropped, as the journal could not be written in time",
                Cause::Damaged => "cannot be read, as the journal was damaged",
                Cause::Moved => "are in a journal file that was moved or deleted",
            },
        };
        merged.into_iter().map(describe).collect()
    }

    pub fn finding(&self) -> Finding {
        let count = self.requests.map_or("Some".into(), |count| count.to_string());
        let from = self.from.as_ref().map(|from| format!("from {from} ")).unwrap_or_default();
        Finding {
            kind: "incomplete",
            text: "The journal lacks part of this period.".into(),
            evidence: format!("{count} records {from}up to {} {}.", self.until, self.why),
        }
    }
}

pub(crate) fn cut_finding(cut: &Cut) -> Finding {
    let [from, until] = [cut.from, cut.until].map(rfc_3339);
    let bound = if cut.grain == Grain::Hour { "a full hour" } else { "the first of a month" };
    Finding {
        kind: "period_cut",
        text: "The period takes only a part of a rollup, so deleted requests there are left out."
            .into(),
        evidence: format!(
            "Records from {from} to {until} are deleted, and their sums are kept only for the whole \
             {}. Start and end the period on {bound}, in UTC.",
            cut.grain.as_str()
        ),
    }
}

pub(crate) fn rfc_3339(time: SystemTime) -> String {
    format!("{:.0}", Timestamp::try_from(time).unwrap_or_default())
}
