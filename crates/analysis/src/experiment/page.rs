//! An experiment's report for people.

use tailwise_core::Metric;

use super::{ArmReport, ExperimentReport, Interval, Question, Ruling};
use crate::present::{Page, Sheet, figure};
use crate::{Finding, Latency};

/// One request costs too little to print.
const COSTED_REQUESTS: f64 = 1e6;

impl ExperimentReport {
    pub fn to_page(&self) -> Page {
        let (kind, verdict) = match self.decision.verdict {
            Ruling::Winner => ("winner", "there is a winner"),
            Ruling::Equivalent => ("equivalent", "equivalent"),
            Ruling::Undecided if self.unfair => ("undecided", "an unfair comparison"),
            Ruling::Undecided => ("undecided", "undecided"),
            Ruling::Invalid => ("invalid", "invalid"),
        };
        let (name, epoch) = (&self.name, self.epoch);
        let text = format!("{name}, epoch {epoch}: {verdict}.");
        let evidence = format!(
            "{} Compared: {}. Not compared: {}.",
            self.decision.summary,
            if self.compared.is_empty() { "nothing".into() } else { self.compared.join(", ") },
            self.not_compared.join(", ")
        );
        let verdict = Finding { kind, text, evidence };
        let mut notes = vec![
            "Brackets hold 95% intervals, clustered by conversation and valid however often you look."
                .into(),
        ];
        notes.extend(
            (self.sampled_one_in > 1).then(|| {
                format!("Every figure is of one conversation in {}.", self.sampled_one_in)
            }),
        );
        notes.extend((self.journals > 1).then(|| {
            format!(
                "It merges {} journals. A conversation that its client does not name, or that a \
                 shadow gets, counts once in each that has it.",
                self.journals
            )
        }));
        Page {
            title: format!("Tailwise experiment {name}"),
            findings: [verdict].into_iter().chain(self.findings.iter().cloned()).collect(),
            sheets: [self.arms_sheet()].into_iter().chain(self.levels_sheet()).collect(),
            charts: self.charts(),
            notes,
            ..Page::default()
        }
    }

    fn arms_sheet(&self) -> Sheet {
        let line = |label: &str, cell: &dyn Fn(&ArmReport) -> [String; 2]| {
            let cells = self
                .arms
                .iter()
                .flat_map(|it| cell(it).into_iter().take(2 - usize::from(it.control)));
            [label.to_owned()].into_iter().chain(cells).collect::<Vec<_>>()
        };
        let plain =
            |label, cell: fn(&ArmReport) -> String| line(label, &|it| [cell(it), String::new()]);
        let compared = |label: &str, key: &str, value: &dyn Fn(&ArmReport) -> Option<f64>| {
            let scale = match key {
                "cost_per_request" => COSTED_REQUESTS,
                _ if label.ends_with('%') => 100.0,
                _ => 1.0,
            };
            line(label, &|arm| {
                let difference = arm.differences.get(key).map(|it| bracketed(*it, scale, ""));
                [figure(value(arm).map(|it| it * scale)), difference.unwrap_or_default()]
            })
        };
        let mean = |label, key| compared(label, key, &|arm| arm.mean(key));
        let mut rows = vec![
            plain("engine", |it| {
                let facts = &it.arm.facts;
                Vec::from_iter(facts.engines.iter().chain(&facts.versions).map(String::as_str))
                    .join(" ")
            }),
            plain("share, %", |it| figure(Some(it.arm.share * 100.0))),
            plain("conversations", |it| it.conversations.to_string()),
            plain("requests", |it| it.requests.to_string()),
            plain("errors", |it| it.errors.to_string()),
            plain("failovers", |it| it.failovers.to_string()),
            plain("spilled", |it| it.spilled.to_string()),
            plain("rejected", |it| it.rejected.to_string()),
            plain("cancelled", |it| it.cancelled.to_string()),
            mean("SLO attainment, %", "slo_attainment"),
            mean("failed, %", "error_rate"),
            mean("cancelled or 4xx, %", "unanswered_rate"),
        ];
        for (name, metric) in
            [("TTFT", Metric::Ttft), ("TPOT", Metric::Tpot), ("end-to-end", Metric::E2e)]
        {
            for (at, percentile) in ["p50", "p95", "p99"].into_iter().enumerate() {
                let value = |arm: &ArmReport| {
                    let Latency { p50, p95, p99, .. } = match metric {
                        Metric::Ttft => arm.ttft_ms,
                        Metric::Tpot => arm.tpot_ms,
                        _ => arm.e2e_ms,
                    };
                    [p50, p95, p99][at]
                };
                let key = format!("{metric}_ms.{percentile}");
                rows.push(compared(&format!("{name} {percentile}, ms"), &key, &value));
            }
        }
        rows.extend([
            mean("tok/s per user", "per_user_tokens_per_s"),
            mean("at concurrency", "mean_concurrency"),
            mean("output tokens", "mean_output_tokens"),
            mean("cache hits, %", "cache_hit_rate"),
        ]);
        let observed = [
            ("tok/s within the SLO", "goodput_tokens_per_s"),
            ("cost of a million requests", "cost_per_request"),
            ("prompt tokens", "mean_prompt_tokens"),
            ("empty, %", "empty_rate"),
            ("bad tool call or JSON, %", "malformed_rate"),
            ("looped, %", "looped_rate"),
            ("cut off, %", "cut_off_rate"),
            ("agreement, %", "agreement"),
            ("mean score, %", "feedback"),
        ];
        let is_seen = |(_, key): &(_, &str)| self.arms.iter().any(|arm| arm.mean(key).is_some());
        rows.extend(observed.into_iter().filter(is_seen).map(|(label, key)| mean(label, key)));
        let headings = line("", &|it| {
            let role = match it {
                ArmReport { control: true, .. } => "\n(control)",
                _ if it.arm.shadow => "\n(shadow)",
                _ => "",
            };
            [format!("{}{role}", it.arm.name), "less the control".into()]
        });
        Sheet { title: "Arms".into(), headings, name_columns: 1, rows }
    }

    fn levels_sheet(&self) -> Option<Sheet> {
        let metric = self.question.metric;
        let (unit, scale) = match metric {
            Metric::SloAttainment | Metric::Feedback => ("%", 100.0),
            Metric::Throughput => ("tok/s", 1.0),
            Metric::Cost => ("for a million", COSTED_REQUESTS),
            _ => ("ms", 1.0),
        };
        let rows = self.by_concurrency.iter().flat_map(|level| {
            level.arms.iter().map(move |arm| {
                vec![
                    level.range(),
                    arm.name.clone(),
                    arm.requests.to_string(),
                    figure(arm.per_user_tokens_per_s),
                    figure(arm.value.map(|it| it * scale)),
                    arm.comparison
                        .and_then(|it| it.effect)
                        .map_or(String::new(), |it| effect(metric, it)),
                ]
            })
        });
        let (rows, value): (Vec<_>, _) =
            (rows.collect(), format!("{},\n{unit}", metric_name(metric)));
        let headings =
            ["at once", "arm", "requests", "tok/s\nper user", &value, "against the control"];
        let (title, headings) = ("At matched concurrency".into(), headings.map(Into::into).into());
        (!rows.is_empty()).then_some(Sheet { title, headings, name_columns: 2, rows })
    }
}

pub(super) fn metric_name(metric: Metric) -> String {
    let name = match metric.latency().unwrap_or(metric) {
        Metric::SloAttainment => "SLO attainment",
        Metric::Throughput => "throughput within the SLO",
        Metric::Cost => "cost per request",
        Metric::Feedback => "the mean score",
        Metric::Ttft => "TTFT",
        Metric::Tpot => "TPOT",
        _ => "end-to-end time",
    };
    metric.percentile().map_or(name.into(), |(_, percent)| format!("p{percent} {name}"))
}

pub(super) fn effect(metric: Metric, interval: Interval) -> String {
    bracketed(interval, 100.0, if metric.is_share() { " points" } else { "%" })
}

pub(super) fn margin(Question { metric, margin }: Question) -> String {
    let hundredths = (margin * 1e6).round() / 1e4;
    match metric {
        _ if metric.is_share() && hundredths == 1.0 => "1 point".into(),
        _ if metric.is_share() => format!("{hundredths} points"),
        _ => format!("{hundredths}%"),
    }
}

fn bracketed(Interval { estimate, low, high }: Interval, scale: f64, unit: &str) -> String {
    let signed =
        |it: f64| format!("{}{}", if it < 0.0 { '-' } else { '+' }, figure(Some(it.abs() * scale)));
    let [low, high] = [low, high].map(|end| end.map_or("?".into(), signed));
    format!("{}{unit} [{low}, {high}]", signed(estimate))
}
