//! How a result was measured, in words that can be published.

use serde::Serialize;
use tailwise_analysis::present::Sheet;

use crate::additions::Fingerprint;
use crate::{Load, Results, Workload};

/// Equal text means the same setting.
#[derive(Clone, Serialize)]
pub(crate) struct Method {
    pub date: String,
    pub command: String,
    pub tailwise_version: String,
    pub workload: String,
    pub load: String,
    pub runs: String,
    pub sampling: String,
    pub system_prompt: String,
    pub extra_body: String,
    pub slo: String,
}

impl Method {
    pub fn of(results: &Results) -> Self {
        let spec = &results.spec;
        // The program's own path says more of the user's machine than of the benchmark.
        let arguments = results.command.iter().skip(1).map(String::as_str);
        let requests = spec.requests.map_or(String::new(), |count| format!(" of {count} requests"));
        let stops = if spec.ignore_eos { "with" } else { "without" };
        Self {
            date: results.started_at.clone(),
            command: shlex::try_join(["tailwise"].into_iter().chain(arguments)).unwrap_or_default(),
            tailwise_version: results.tailwise_version.clone(),
            workload: workload(results),
            load: load(&spec.load),
            runs: format!(
                "{}{requests} at each load, after {} of warm-up; seed {}; streamed, {stops} \
                 ignore_eos",
                spec.repeats, spec.warm_up, spec.seed
            ),
            sampling: spec.temperature.map_or("the engine's defaults".into(), |temperature| {
                format!("temperature {temperature} with a fixed seed")
            }),
            system_prompt: addition(results.system.as_ref()),
            extra_body: addition(results.extra_body.as_ref()),
            slo: spec.slo.to_string(),
        }
    }

    /// Of a second result, only what differs from the `first`.
    pub fn sheet(&self, file: &str, first: Option<&Self>) -> Sheet {
        let is_new = |row: &(_, &String)| first.is_none_or(|first| !first.rows().contains(row));
        let rows = self.rows().into_iter().filter(is_new);
        Sheet {
            title: if first.is_some() { "Method, where it differs" } else { "Method" }.into(),
            headings: vec![String::new(), file.into()],
            name_columns: 2,
            rows: rows.map(|(name, value)| vec![name.into(), value.clone()]).collect(),
        }
    }

    fn rows(&self) -> [(&'static str, &String); 10] {
        [
            ("date", &self.date),
            ("command", &self.command),
            ("Tailwise", &self.tailwise_version),
            ("workload", &self.workload),
            ("load", &self.load),
            ("runs", &self.runs),
            ("sampling", &self.sampling),
            ("system prompt", &self.system_prompt),
            ("extra body", &self.extra_body),
            ("SLO", &self.slo),
        ]
    }
}

fn workload(results: &Results) -> String {
    let api = if results.spec.completions { "completions" } else { "chat" };
    let hash = results.trace_hash.as_ref().or(results.prompts_hash.as_ref());
    let hash = hash.map_or("", String::as_str);
    match &results.spec.workload {
        Workload::Generated { input, output, shared_prefix, turns } => {
            let mut text = format!("{api} of random words, {input} tokens in and {output} out");
            if *shared_prefix > 0.0 {
                text += &format!(", {shared_prefix} of each shared");
            }
            if *turns > 1 {
                text += &format!(", {turns} turns");
            }
            text
        }
        Workload::Trace { .. } => format!("{api} of random words, as the trace {hash} has them"),
        Workload::Prompts { output, verbatim, .. } => {
            let opening = if *verbatim { "verbatim" } else { "with a new opening in each run" };
            format!("{api} of the prompts {hash}, {opening}, {output} tokens out")
        }
    }
}

fn load(load: &Load) -> String {
    fn list(values: &[impl ToString]) -> String {
        values.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
    match load {
        Load::Concurrency(levels) => format!("{} clients that send again on a reply", list(levels)),
        Load::Rate(rates) => format!("{} requests a second, whatever the replies do", list(rates)),
        Load::Speed(factors) => format!("{} times the trace's pace", list(factors)),
        Load::Search => "a search for the highest rate that holds the SLO".into(),
    }
}

fn addition(fingerprint: Option<&Fingerprint>) -> String {
    match fingerprint {
        None => "none".into(),
        Some(Fingerprint { settings: Some(settings), .. }) => settings.to_string(),
        Some(Fingerprint { hash, .. }) => format!("text with the hash {hash}"),
    }
}
