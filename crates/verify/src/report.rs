//! The result, as JSON and as text.

use std::collections::BTreeMap;

use serde::Serialize;
use tailwise_analysis::Finding;
use tailwise_analysis::present::{Page, Sheet};

use crate::Settings;
use crate::answers::Answers;
use crate::judge::{Comparison, Scores, Share};
use crate::pool::{Member, Pool};
use crate::session::Failure;

/// From the best to the worst. A report has the worst of its servers'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It was sent nothing, on purpose.
    Skipped,
    Reference,
    Same,
    NotCompared,
    Differs,
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// `Skipped` if there was nothing to compare.
    pub verdict: Verdict,
    tolerance: f64,
    pools: Vec<PoolReport>,
    /// Backends that are in no pool because they could not be asked what they serve.
    unreachable: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct PoolReport {
    model: Option<String>,
    servers: Vec<ServerReport>,
    notes: Vec<String>,
}

#[derive(Debug, Serialize)]
struct ServerReport {
    name: String,
    engine: Option<String>,
    verdict: Verdict,
    /// Why it was skipped or not compared.
    reason: Option<String>,
    scores: Option<Scores>,
    #[serde(flatten)]
    comparison: Comparison,
}

impl PoolReport {
    pub fn new(pool: &Pool, answers: &[Result<Answers, Failure>], settings: &Settings) -> Self {
        let all_embed = answers.iter().all(|answers| matches!(answers, Err(Failure::Embeds)));
        let reference = answers.first().and_then(|answers| answers.as_ref().ok());
        let server = |(at, (member, answers)): (usize, (&Member, &Result<Answers, Failure>))| {
            let mut comparison = Comparison::default();
            let (verdict, reason) = match (answers, reference) {
                (Err(Failure::Embeds), _) => (
                    if all_embed { Verdict::Skipped } else { Verdict::NotCompared },
                    Some("it serves embeddings, and only chat is compared".into()),
                ),
                (Err(Failure::Error(error)), _) => (Verdict::NotCompared, Some(error.clone())),
                (Ok(_), None) => (Verdict::NotCompared, Some("the reference failed".into())),
                (Ok(_), Some(_)) if at == 0 => (Verdict::Reference, None),
                (Ok(other), Some(reference)) => {
                    comparison = Comparison::of(reference, other, pool, settings);
                    match comparison.doubt.take() {
                        _ if !comparison.differences.is_empty() => (Verdict::Differs, None),
                        Some(doubt) => (Verdict::NotCompared, Some(doubt)),
                        None => (Verdict::Same, None),
                    }
                }
            };
            ServerReport {
                name: member.backend.name.clone(),
                engine: member.facts.as_ref().ok().map(|facts| facts.engine.to_string()),
                verdict,
                reason,
                scores: answers.as_ref().ok().map(|answers| Scores::of(answers, settings)),
                comparison,
            }
        };
        let skipped = pool.skipped.iter().map(|(name, reason)| ServerReport {
            name: name.clone(),
            engine: None,
            verdict: Verdict::Skipped,
            reason: Some((*reason).into()),
            scores: None,
            comparison: Comparison::default(),
        });
        let asked = pool.members.iter().zip(answers).enumerate().map(server);
        let servers: Vec<_> = asked.chain(skipped).collect();
        let others: Vec<_> = answers.iter().skip(1).flatten().collect();
        let agree = |other: &&Answers| {
            let comparison = Comparison::of(others[0], other, pool, settings);
            comparison.differences.is_empty() && comparison.doubt.is_none()
        };
        let differing = servers.iter().filter(|server| server.verdict == Verdict::Differs).count();
        let is_outvoted = differing > 1 && differing == others.len() && others.iter().all(agree);
        let outvoted =
            "The others agree with each other, so it may be the reference that is wrong.";
        let notes = is_outvoted.then(|| outvoted.into()).into_iter().collect();
        Self { model: pool.name.clone(), servers, notes }
    }

    fn to_text(&self, tolerance: f64) -> String {
        let of_model = self.model.as_ref().map_or(String::new(), |model| format!(" of {model}"));
        let mut page = Page::default();
        page.sheets.push(self.sheet(format!("Servers{of_model}"), SERVERS, |_| true));
        let is_compared = |server: &ServerReport| server.comparison.same_text.is_some();
        if self.servers.iter().any(is_compared) {
            let title = format!("Gap in log-probability (tolerance {tolerance})");
            page.sheets.push(self.sheet(title, GAPS, is_compared));
        }
        let mut noted = BTreeMap::<&str, Vec<&str>>::new();
        for ServerReport { name, verdict, reason, comparison, .. } in &self.servers {
            let reason =
                reason.iter().map(|reason| format!("{name} is {}: {reason}", verdict.word()));
            page.notes.extend(reason);
            for note in &comparison.notes {
                noted.entry(note).or_default().push(name);
            }
            page.findings.extend(comparison.differences.iter().map(|difference| Finding {
                kind: difference.cause.name(),
                text: format!(
                    "{name} differs: {}. {}",
                    difference.cause.name(),
                    difference.evidence
                ),
                evidence: format!("Fix: {}", difference.fix),
            }));
        }
        page.notes
            .extend(noted.iter().map(|(note, names)| format!("{}: {note}", names.join(", "))));
        page.notes.extend(self.notes.iter().cloned());
        page.to_text()
    }

    /// Leaves out the columns that are empty, except the gap.
    fn sheet(
        &self,
        title: String,
        columns: &[Column],
        has_row: fn(&ServerReport) -> bool,
    ) -> Sheet {
        let servers = || self.servers.iter().filter(|server| has_row(server));
        let is_shown = |(heading, cell): &&Column| {
            *heading == "gap" || servers().any(|server| cell(server).is_some())
        };
        let columns: Vec<_> = columns.iter().filter(is_shown).collect();
        let row =
            |server| columns.iter().map(|(_, cell)| cell(server).unwrap_or("-".into())).collect();
        Sheet {
            title,
            headings: columns.iter().map(|(heading, _)| (*heading).into()).collect(),
            name_columns: 1,
            rows: servers().map(row).collect(),
        }
    }
}

/// A heading, and how to fill the cells under it.
type Column = (&'static str, fn(&ServerReport) -> Option<String>);

const SERVERS: &[Column] = &[
    ("server", |it| Some(it.name.clone())),
    ("engine", |it| it.engine.clone()),
    ("verdict", |it| Some(it.verdict.word().into())),
    ("same prompt\ncount", |it| share(it.comparison.same_prompt_count)),
    ("same\ntext", |it| share(it.comparison.same_text)),
    ("tool calls\nthat fit", |it| share(Some(it.scores.as_ref()?.tool_calls))),
    ("JSON\nthat fits", |it| share(Some(it.scores.as_ref()?.structured_output))),
    ("right\nanswers", |it| share(it.scores.as_ref()?.right_answers)),
];

const GAPS: &[Column] = &[
    SERVERS[0],
    ("gap", |it| nats(it.comparison.gap.overall)),
    ("one\nword", |it| nats(it.comparison.gap.one_word)),
    ("first\ntoken", |it| nats(it.comparison.gap.first_token)),
    ("later\ntokens", |it| nats(it.comparison.gap.later_tokens)),
    ("short\nprompts", |it| nats(it.comparison.gap.short)),
    ("long\nprompts", |it| nats(it.comparison.gap.long)),
    ("your\nprompts", |it| nats(it.comparison.gap.own)),
    ("tokens\ncompared", |it| Some(it.comparison.gap.tokens.to_string())),
];

fn share(share: Option<Share>) -> Option<String> {
    share.map(|share| share.to_string())
}

fn nats(gap: Option<f64>) -> Option<String> {
    gap.map(|gap| format!("{gap:.3}"))
}

impl Verdict {
    fn word(self) -> &'static str {
        match self {
            Self::Skipped => "skipped",
            Self::Reference => "reference",
            Self::Same => "same",
            Self::NotCompared => "not compared",
            Self::Differs => "differs",
        }
    }
}

impl Report {
    pub(crate) fn new(pools: Vec<PoolReport>, unreachable: Vec<String>, tolerance: f64) -> Self {
        let verdicts = pools.iter().flat_map(|pool| &pool.servers).map(|server| server.verdict);
        let verdicts = verdicts.chain(unreachable.iter().map(|_| Verdict::NotCompared));
        let worst = verdicts.filter(|verdict| *verdict >= Verdict::Same).max();
        Self { verdict: worst.unwrap_or(Verdict::Skipped), tolerance, pools, unreachable }
    }

    pub fn to_text(&self) -> String {
        let count = |verdict| {
            let servers = self.pools.iter().flat_map(|pool| &pool.servers);
            servers.filter(|server| server.verdict == verdict).count()
        };
        let unreachable = self.unreachable.iter().map(|why| format!("Not compared: {why}"));
        let summary = format!(
            "Same: {}. Different: {}. Not compared: {}. Skipped: {}.",
            count(Verdict::Same),
            count(Verdict::Differs),
            count(Verdict::NotCompared) + self.unreachable.len(),
            count(Verdict::Skipped),
        );
        let end = Page { notes: unreachable.chain([summary]).collect(), ..Page::default() };
        let pools = self.pools.iter().map(|pool| pool.to_text(self.tolerance));
        pools.chain([end.to_text()]).collect::<Vec<_>>().join("\n")
    }
}
