//! The front of a report, for a reader who does not run the fleet: what it is of, how each backend
//! did, and what things cost.

use super::sheet::{self, Column, or_unobserved};
use super::{Sheet, UNOBSERVED, amount, figure, level, percent};
use crate::scope::AppliedSlo;
use crate::{Curve, Key, Report, Row, Scope, Summary, TokenCost};

#[derive(Default)]
pub struct Front {
    /// Labelled lines under the title.
    pub facts: Vec<(&'static str, String)>,
    /// They come before the charts and the other tables.
    pub sheets: Vec<Sheet>,
    /// Each with its meaning. A terminal does not show them.
    pub terms: Vec<(&'static str, &'static str)>,
}

const TERMS: &[(&str, &str)] = &[
    (
        "SLO",
        "The latency targets, and the share of requests that must meet them. A request that fails, or is turned away for overload, misses them.",
    ),
    (
        "Attainment",
        "The share of requests that met the targets. \"Holds p99\" means that it is at least 99%. Unjudged requests are those that no target applies to, such as batch work, which is in no latency either.",
    ),
    (
        "Backend",
        "A server that runs a model. A request that fails on one and goes on to another has failed over.",
    ),
    ("Tenant", "A team or an application with its own keys."),
    (
        "Token",
        "A piece of text, about three quarters of an English word. Prompt tokens are read, output tokens are written, and tok/s is tokens a second.",
    ),
    (
        "TTFT",
        "Time to first token: how long a user waits for a reply to begin. A streamed reply is shown as it is written, and an unstreamed one only when it is whole.",
    ),
    (
        "TPOT, ITL",
        "The mean time for each later token of a reply, and the single gaps between its pieces: how fast, and how evenly, text appears.",
    ),
    ("End-to-end", "From a request's arrival to the end of its reply."),
    ("p50, p95, p99", "Half, 95% and 99% of the requests took no longer than this."),
    (
        "Concurrency",
        "The requests that a backend works on at once. More of them raise its total output, up to a plateau, and slow each user.",
    ),
    (
        "Errors, rejected, cancelled",
        "The fleet failed the request; it was turned away for overload or a limit; its client left. A client error is an invalid request.",
    ),
    (
        "Cache hits, KV use, preemptions",
        "Prompt tokens that a backend did not have to read again; how full its working memory was; and how often it paused a request for lack of that.",
    ),
    ("A dash", "The figure was not measured, or the data cannot support it."),
];

const COST_TERMS: &[(&str, &str)] = &[
    (
        "Cost",
        "What tokens are charged at their model's price at the time. Amounts are in the currency of the prices.",
    ),
    (
        "GPU time",
        "Time on a backend, with each moment split evenly among the requests that ran in it.",
    ),
    (
        "As served",
        "What the backends cost by the hour, idle hours included, divided by the tokens that they served.",
    ),
    ("At capacity", "The same, had they always served as much as they can inside the SLO."),
];

const SPILL_TERM: (&str, &str) = (
    "Spill",
    "Requests that would have missed the SLO on their own model's backends, and were sent to another model. The other tables count them under that one.",
);

/// In these tables the conclusions come first, as a phone shows only three columns.
const CHARGES: &[Column] = &[
    ("cost", cost),
    ("share of\nGPU time", |row| or_unobserved(row.gpu_share.map(percent))),
    ("GPU\ntime", |row| or_unobserved(row.gpu_seconds.map(|seconds| time(seconds * 1e3)))),
    sheet::REQUESTS[0],
    sheet::TOKENS[0],
    sheet::TOKENS[1],
];

const SUMMARY: &[Column] = &[
    ("met the\nSLO", sheet::attainment),
    sheet::REQUESTS[0],
    ("failed", |row| (row.errors + row.failed_over).to_string()),
    ("first token,\ntypical", |row| or_unobserved(row.ttft_ms.p50.map(time))),
    ("first token,\nslowest 1%", |row| {
        or_unobserved(row.ttft_ms.p99.map(time)) + sheet::few_samples(row, "ttft_ms")
    }),
    sheet::THROUGHPUT[2],
];

impl Front {
    pub(super) fn of(report: &Report) -> Self {
        let costs: Vec<_> = token_costs(report).into_iter().chain(charges(report)).collect();
        let mut terms =
            if costs.is_empty() { TERMS.to_vec() } else { [TERMS, COST_TERMS].concat() };
        let spill = super::spill::sheets(report.spills());
        terms.extend((!spill.is_empty()).then_some(SPILL_TERM));
        let sheets = summary(report).into_iter().chain(costs).chain(spill).collect();
        Self { facts: report.scope.facts(), sheets, terms }
    }
}

impl Scope {
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let for_people = |time: &String| time.replace('T', " ").replace('Z', "");
        let period = match self.bounds().map(|bound| bound.map(for_people)) {
            [Some(from), Some(until)] => format!("{from} to {until} UTC"),
            [Some(from), None] => format!("from {from} UTC"),
            [None, Some(until)] => format!("up to {until} UTC"),
            [None, None] => "all".into(),
        };
        vec![("Period", period), ("Filters", self.filters_text()), ("SLO", self.slo_text())]
    }

    /// As they were asked for, or else as far as the requests reach.
    pub(super) fn bounds(&self) -> [Option<&String>; 2] {
        [
            self.since.as_ref().or(self.first_arrival.as_ref()),
            self.until.as_ref().or(self.last_finish.as_ref()),
        ]
    }

    pub(super) fn filters_text(&self) -> String {
        let each = self.filters.iter().map(|(key, names)| format!("{key} {}", names.join(" or ")));
        each.reduce(|all, next| format!("{all}; {next}")).unwrap_or("none".into())
    }

    pub(super) fn slo_text(&self) -> String {
        let each: Vec<_> = self.slos.iter().map(slo_text).collect();
        match &each[..] {
            [] => "no request was judged".into(),
            [only] => only.clone(),
            _ => format!("it differed between requests, and included: {}", each.join("; ")),
        }
    }
}

fn slo_text(slo: &AppliedSlo) -> String {
    let exact = |ms: f64| if ms < 1e3 { format!("{ms} ms") } else { format!("{} s", ms / 1e3) };
    let allowance = match slo.ttft_per_1k_tokens_ms {
        0.0 => String::new(),
        ms => format!(" (plus {} for each 1,000 prompt tokens)", exact(ms)),
    };
    let targets = [
        slo.ttft_ms.map(|ms| format!("their first token within {}{allowance}", exact(ms))),
        slo.tpot_ms.map(|ms| format!("later tokens in {} each", exact(ms))),
        slo.e2e_ms.map(|ms| format!("their whole reply within {}", exact(ms))),
    ];
    let targets: Vec<_> = targets.into_iter().flatten().collect();
    format!("{}% of requests get {}", slo.percentile, targets.join(" and "))
}

fn summary(report: &Report) -> Option<Sheet> {
    let rows = report.summaries.iter().map(|summary| &summary.row);
    let mut sheet = sheet::sheet("Backends".into(), SUMMARY, rows.clone());
    sheet.headings.push("held the SLO\nup to".into());
    for (cells, row) in sheet.rows.iter_mut().zip(rows) {
        let mut curves = report.curves.iter();
        let curve = curves.find(|curve| row.key(Key::Backend) == Some(curve.backend.as_str()));
        cells.push(or_unobserved(curve.and_then(held_to)));
    }
    (!sheet.rows.is_empty()).then_some(sheet)
}

/// The most that a backend was given must not read as the most that it can take.
fn held_to(curve: &Curve) -> Option<String> {
    let or_more = if curve.first_outside_slo().is_some() { "" } else { " or more" };
    Some(format!("{}{or_more} at once", level(curve.slo_held_to?)))
}

fn token_costs(report: &Report) -> Option<Sheet> {
    let fleet = report.token_cost.as_ref().filter(|cost| cost.withheld.is_none())?;
    let cells = |name: &str, cost: &TokenCost| -> Vec<String> {
        let per_million = [
            cost.per_million_output_tokens,
            cost.per_million_output_tokens_at_capacity,
            cost.per_million_tokens,
        ];
        let per_million = per_million.map(|cost| or_unobserved(cost.map(amount)));
        let paid = [cost.hours, cost.cost].map(amount);
        [name.into()].into_iter().chain(per_million).chain(paid).collect()
    };
    let of_backend = |Summary { row, token_cost }: &Summary| {
        Some(cells(row.key(Key::Backend)?, token_cost.as_ref()?))
    };
    let headings = [
        "backend",
        "output tokens,\nas served",
        "output tokens,\nat capacity",
        "all tokens,\nas served",
        "hours",
        "cost of\nthe hours",
    ];
    Some(Sheet {
        title: "Cost of a million tokens".into(),
        headings: headings.map(Into::into).into(),
        name_columns: 1,
        rows: report
            .summaries
            .iter()
            .filter_map(of_backend)
            .chain([cells("total", fleet)])
            .collect(),
    })
}

fn charges(report: &Report) -> Option<Sheet> {
    let is_of_payer = |row: &Row| {
        row.keys.iter().any(|(key, _)| matches!(key, Key::Tenant | Key::KeyId | Key::User))
    };
    (report.total.priced_cost.is_some() || report.groups.iter().any(is_of_payer)).then(|| {
        sheet::sheet("Charges".into(), CHARGES, report.groups.iter().chain([&report.total]))
    })
}

fn cost(row: &Row) -> String {
    match (row.cost, row.priced_cost) {
        (Some(cost), _) => sheet::marked(row, amount(cost)),
        (None, Some(part)) => format!("{} + {} unpriced", amount(part), row.unpriced_requests),
        (None, None) => UNOBSERVED.into(),
    }
}

fn time(ms: f64) -> String {
    let units = [(3_600_000.0, "h"), (60_000.0, "min"), (1000.0, "s")];
    let (size, unit) = units.into_iter().find(|(size, _)| ms >= *size).unwrap_or((1.0, "ms"));
    format!("{} {unit}", figure(Some(ms / size)))
}
