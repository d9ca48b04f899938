//! A verdict is stored with its epoch, so that it outlasts the records that it came from, and does
//! not come and go while the evidence is near the threshold.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tailwise_store::state::{Epoch, Log, State};

use super::{Comparison, Decision, ExperimentReport, Ruling, fairness};
use crate::{Error, Finding};

/// The same verdict is stored again once it rests on this many times the requests.
const REFRESH_GROWTH: f64 = 1.1;

#[derive(Deserialize, Serialize)]
struct Kept {
    decision: Decision,
    /// By arm.
    comparisons: Vec<Option<Comparison>>,
    requests: u64,
}

impl ExperimentReport {
    /// Stores the verdict in the data folder, if it is one and is news there.
    pub fn keep_verdict(&self, data_dir: &Path) -> Result<(), Error> {
        if !matches!(self.decision.verdict, Ruling::Winner | Ruling::Equivalent) {
            return Ok(());
        }
        let kept = serde_json::json!(Kept {
            decision: self.decision.clone(),
            comparisons: self.arms.iter().map(|arm| arm.comparison).collect(),
            requests: self.requests(),
        });
        State::at(data_dir).update(&self.name, |log: Option<Log>| {
            let mut log = log?;
            let is_news = |epoch: &&mut Epoch| {
                self.is_of(epoch)
                    && Kept::of(epoch, self.journals).is_none_or(|old| self.outdates(&old))
            };
            if let Some(epoch) = log.epochs.iter_mut().find(is_news) {
                epoch.verdicts.insert(self.journals, kept.clone());
            }
            Some(log)
        })?;
        Ok(())
    }

    /// Puts the stored verdict in place of this one, unless this is one too and rests on no fewer
    /// requests.
    pub fn recall_verdict(&mut self, data_dir: &Path) -> Result<(), Error> {
        let log = State::at(data_dir).get::<Log>(&self.name)?.unwrap_or_default();
        let Some(epoch) = log.epochs.iter().find(|epoch| self.is_of(epoch)) else { return Ok(()) };
        let requests = self.requests();
        // One replica's own verdict is better than what is left of all the journals.
        let of_one = || Kept::of(epoch, 1).filter(|kept| kept.requests > requests);
        let stands = |kept: &Kept| {
            (self.decision.verdict == Ruling::Undecided || requests < kept.requests)
                && kept.is_still_fair(epoch)
        };
        let Some(kept) = Kept::of(epoch, self.journals).or_else(of_one).filter(stands) else {
            return Ok(());
        };
        let evidence = match requests < kept.requests {
            true => format!("The figures are of the {requests} that the journal still has."),
            false => format!(
                "The figures are of all {requests}, which would not settle it alone. {}",
                self.decision.summary
            ),
        };
        let text = format!("The verdict was reached on {} requests, and is kept.", kept.requests);
        self.findings.insert(0, Finding { kind: "kept_verdict", text, evidence });
        self.arms.iter_mut().zip(kept.comparisons).for_each(|(arm, kept)| arm.comparison = kept);
        (self.decision, self.unfair) = (kept.decision, false);
        Ok(())
    }

    fn is_of(&self, epoch: &Epoch) -> bool {
        epoch.number == self.epoch && epoch.question == Some(self.question)
    }

    fn outdates(&self, old: &Kept) -> bool {
        let growth = if old.decision.winner == self.decision.winner { REFRESH_GROWTH } else { 1.0 };
        self.requests() as f64 >= old.requests as f64 * growth
    }

    fn requests(&self) -> u64 {
        self.arms.iter().map(|arm| arm.requests).sum::<u64>() * self.sampled_one_in
    }
}

impl Kept {
    fn of(epoch: &Epoch, journals: u32) -> Option<Self> {
        Self::deserialize(epoch.verdicts.get(&journals)?).ok()
    }

    /// A verdict that rested on `may_differ` does not outlast it.
    fn is_still_fair(&self, epoch: &Epoch) -> bool {
        let winner = epoch.arms.iter().find(|arm| Some(&arm.name) == self.decision.winner.as_ref());
        winner
            .or(epoch.arms.first())
            .is_none_or(|arm| !fairness::has_unfair_facts(epoch, &arm.facts))
    }
}
