//! The backends that a forecast can use, and the fleet that a change makes of them.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use tailwise_core::Outcome;
use tailwise_emulator::Profile;
use tailwise_workload::Trace;

use super::Change;
use crate::plan::fleet::{Fleet, Member};
use crate::plan::{Fitted, fit};

const MAX_BACKENDS: usize = 1024;

#[derive(Clone)]
pub(super) struct Candidate {
    pub fitted: Fitted,
    /// As it reported, or as the user says.
    pub context: Option<u32>,
    longest_prompt_served: u32,
}

/// What to assume where the records end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(super) enum Beyond {
    /// A backend runs no more requests at once, and takes no longer prompts, than it was seen to.
    Nothing,
    /// Its fit holds at any concurrency.
    Concurrency,
    /// It also takes every prompt, unless its context is known.
    Context,
    /// A larger batch does not even slow it.
    FreeBatching,
}

pub(super) struct Candidates {
    pub recorded: Vec<Candidate>,
    /// From benchmarks, and those that may have left.
    spare: Vec<Candidate>,
    /// In the fleet, with too few requests to tell their speed.
    pub unfitted: Vec<String>,
}

impl Candidate {
    fn of(member: &Member, contexts: &BTreeMap<String, u32>) -> Option<Self> {
        let served = member
            .records
            .iter()
            .filter(|record| record.outcome == Outcome::Ok || record.ttft.is_some());
        Some(Self {
            fitted: fit(&member.name, &member.records.iter().collect::<Vec<_>>())?,
            context: contexts
                .get(&*member.name)
                .copied()
                .or(member.latest(|record| record.engine_state.context)),
            longest_prompt_served: served
                .filter_map(|record| Some(record.prompt_tokens?.tokens))
                .max()?,
        })
    }

    pub fn profile(&self, trace: &Trace, beyond: Beyond) -> Profile {
        let longest_prompt =
            if beyond >= Beyond::Context { u32::MAX } else { self.longest_prompt_served };
        let taken = trace.calls.iter().filter(|call| call.input_tokens <= longest_prompt);
        let longest = taken.map(|call| call.input_tokens.saturating_add(call.output_tokens)).max();
        let profile = self.fitted.with_context(self.context.or(longest).unwrap_or(0));
        match beyond {
            Beyond::Nothing => {
                Profile { slots: profile.slots.min(self.fitted.peak_concurrency), ..profile }
            }
            Beyond::FreeBatching => {
                Profile { per_sequence_ms: 0.0, per_1k_context_ms: 0.0, ..profile }
            }
            _ => profile,
        }
    }

    /// The longest prompt that it served, if the trace has longer ones and its context is unknown.
    pub fn untried_past(&self, trace: &Trace) -> Option<u32> {
        let has_longer =
            trace.calls.iter().any(|call| call.input_tokens > self.longest_prompt_served);
        (self.context.is_none() && has_longer).then_some(self.longest_prompt_served)
    }
}

impl Candidates {
    /// A benchmark under a recorded backend's name stands in for it, if it went as far.
    pub fn new(recorded: &Fleet, measured: &Fleet, change: &Change) -> anyhow::Result<Self> {
        let others = || measured.members.iter().chain(&recorded.doubtful);
        for name in change.contexts.keys() {
            let is_known = others().chain(&recorded.members).any(|member| *member.name == **name);
            ensure!(
                is_known,
                "--context names {name:?}, which is no recorded or benchmarked backend"
            );
        }
        let candidate = |member| Candidate::of(member, &change.contexts);
        let mut all = Self {
            recorded: Vec::new(),
            spare: others().filter_map(candidate).collect(),
            unfitted: Vec::new(),
        };
        for member in &recorded.members {
            let benchmarked =
                all.spare.extract_if(.., |spare| *spare.fitted.name == *member.name).next();
            match (candidate(member), benchmarked) {
                (Some(own), Some(Candidate { fitted, context, .. }))
                    if fitted.peak_concurrency >= own.fitted.peak_concurrency =>
                {
                    all.recorded.push(Candidate {
                        fitted,
                        context: own.context.or(context),
                        ..own
                    });
                }
                (Some(only), _) | (None, Some(only)) => all.recorded.push(only),
                (None, None) if change.remove.iter().any(|name| **name == *member.name) => {}
                (None, None) => all.unfitted.push(member.name.to_string()),
            }
        }
        ensure!(!all.recorded.is_empty(), "no backend has served enough to tell its speed");
        let names: Vec<_> = recorded.members.iter().map(|member| &*member.name).collect();
        for name in &change.remove {
            ensure!(names.contains(&name.as_str()), "{name:?} is not one of: {names:?}");
        }
        Ok(all)
    }

    pub fn changed(&self, change: &Change) -> anyhow::Result<Vec<&Candidate>> {
        let all = || self.spare.iter().chain(&self.recorded);
        let mut fleet: Vec<_> = self
            .recorded
            .iter()
            .filter(|kept| !change.remove.contains(&kept.fitted.name))
            .collect();
        for (name, count) in &change.add {
            let added =
                all().find(|candidate| candidate.fitted.name == *name).with_context(|| {
                    let known: Vec<_> = all().map(|candidate| &candidate.fitted.name).collect();
                    format!("{name:?} is not one of: {known:?}")
                })?;
            fleet.extend(std::iter::repeat_n(added, (*count).min(MAX_BACKENDS + 1)));
        }
        ensure!(
            (1..=MAX_BACKENDS).contains(&fleet.len()),
            "keep the fleet from 1 to {MAX_BACKENDS} backends"
        );
        Ok(fleet)
    }
}
