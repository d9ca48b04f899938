//! What spilled, as tables and in words.

use std::collections::BTreeMap;

use super::sheet::or_unobserved;
use super::{Page, Sheet, amount, figure, percent};
use crate::{ExtraBackend, Finding, Report, Spill};

impl Report {
    pub fn spills(&self) -> &[Spill] {
        self.spill.as_deref().unwrap_or_default()
    }

    /// Without the report's other figures.
    pub fn to_spill_page(&self) -> Page {
        let mut page = Page { title: "Tailwise spill report".into(), ..Page::default() };
        page.front.facts = self.scope.facts();
        page.front.sheets = sheets(self.spills());
        let of_spill = self.findings.iter().filter(|finding| finding.kind.starts_with("spill_"));
        page.findings = self.gaps().chain(of_spill).cloned().collect();
        if self.spills().is_empty() {
            page.notes
                .push("No recorded request spilled in this period and passes the filters.".into());
        }
        page
    }
}

pub(super) fn sheets(spills: &[Spill]) -> Vec<Sheet> {
    let spilled = |spill: &Spill| {
        vec![
            spill.model.to_string(),
            spill.to(),
            or_unobserved(spill.cost.map(amount)),
            spill.requests.to_string(),
            or_unobserved(spill.share.map(percent)),
            spill.slo_met.to_string(),
            spill.slo_missed.to_string(),
            spill.prompt_tokens.to_string(),
            spill.output_tokens.to_string(),
        ]
    };
    let extra = |Spill { model, extra_backend: it, .. }: &Spill| {
        Some(vec![
            model.to_string(),
            it.like_backend.clone()?,
            it.cheaper_hours?.to_string(),
            amount(it.saving_in_cheaper_hours?),
            amount(it.cost_per_hour?),
            figure(it.backend_output_tokens_per_s),
            or_unobserved(it.period_backend_cost.map(amount)),
            or_unobserved(it.period_avoided_cost.map(amount)),
        ])
    };
    let sheet = |title: &str, headings: &[&str], rows: Vec<_>| {
        let headings = headings.iter().map(|heading| heading.to_string()).collect();
        (!rows.is_empty()).then(|| Sheet { title: title.into(), headings, name_columns: 2, rows })
    };
    let sheets = [
        sheet("Spill", SPILLED, spills.iter().map(spilled).collect()),
        sheet("One more backend", EXTRA_BACKEND, spills.iter().filter_map(extra).collect()),
    ];
    sheets.into_iter().flatten().collect()
}

const SPILLED: &[&str] = &[
    "model",
    "spilled to",
    "cost",
    "requests",
    "share of\nthe model's",
    "met the\nSLO",
    "missed",
    "prompt\ntokens",
    "output\ntokens",
];

const EXTRA_BACKEND: &[&str] = &[
    "model",
    "like",
    "cheaper\nhours",
    "saving in\nthose hours",
    "cost for\nan hour",
    "output\ntok/s",
    "cost for\nthe period",
    "spill that\nit avoids",
];

impl Spill {
    fn to(&self) -> String {
        self.spilled_to.iter().map(|model| &**model).collect::<Vec<_>>().join(" and ")
    }

    pub(crate) fn finding(&self) -> Finding {
        let Self { model, requests, .. } = self;
        let share = self.share.map(|share| format!(" ({})", percent(share))).unwrap_or_default();
        let cost = self.cost.map(|cost| format!(", for {}", amount(cost))).unwrap_or_default();
        let since = self.since.as_ref().map(|time| format!(" after {time}")).unwrap_or_default();
        let to = self.to();
        Finding {
            kind: "spill_cost",
            text: format!(
                "{model} spilled {requests}{share} of its requests to {to}{since}{cost}."
            ),
            evidence: self.extra_backend.in_words(),
        }
    }
}

impl ExtraBackend {
    fn in_words(&self) -> String {
        let why = self.withheld.unwrap_or_default();
        let Some((like, hours)) = self.like_backend.as_ref().zip(self.cheaper_hours) else {
            return format!("Whether one more backend would have cost less is not given: {why}.");
        };
        let when = match (&self.cheaper_at, self.saving_in_cheaper_hours) {
            (Some(times), Some(saving)) if hours > 0 => format!(
                "{hours} {}, most often at {} UTC, and saved {} in them",
                if hours == 1 { "hour" } else { "hours" },
                usual_times(times),
                amount(saving)
            ),
            _ => "no whole hour".into(),
        };
        let kept = match self.period_backend_cost.zip(self.period_avoided_cost) {
            Some((cost, avoided)) => format!(
                "Kept for the whole period it would {}have paid: it costs {}, and avoids {}.",
                if avoided > cost { "" } else { "not " },
                amount(cost),
                amount(avoided)
            ),
            None => format!("Whether keeping one would have paid is not given: {why}."),
        };
        format!(
            "One more backend like {like}, at the {} output tok/s that it has served inside the \
             SLO, would have cost less in {when}. {kept}",
            figure(self.backend_output_tokens_per_s)
        )
    }
}

/// The stretches of the day that were cheaper at least half as often as the commonest hour.
fn usual_times(counts: &BTreeMap<String, u32>) -> String {
    let most = counts.values().copied().max().unwrap_or(0);
    let is_usual = |hour: &u32| counts.get(&format!("{hour:02}:00")).is_some_and(|n| 2 * n >= most);
    let hours: Vec<u32> = (0..24).filter(is_usual).collect();
    let stretch = |run: &[u32]| format!("{:02}:00-{:02}:00", run[0], run[run.len() - 1] + 1);
    hours.chunk_by(|a, b| a + 1 == *b).map(stretch).collect::<Vec<_>>().join(", ")
}
