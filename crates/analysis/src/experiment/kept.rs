//! A verdict is stored with its epoch, so that it outlasts the records that it came from, and does
//! not come and go while the evidence is near the threshold. A win also stands in the epochs that
//! follow it while only the shares change.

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
                && self.allows(kept, epoch)
        };
        let Some(kept) = Kept::of(epoch, self.journals).or_else(of_one).filter(stands) else {
            self.recall_earlier_win(&log, epoch);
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

    fn recall_earlier_win(&mut self, log: &Log, current: &Epoch) {
        let kept_in = |epoch| Some((epoch, Kept::of(epoch, self.journals).or(Kept::of(epoch, 1))?));
        let Some((epoch, kept)) = log.earlier_steps(self.epoch).find_map(kept_in) else { return };
        let Some(winner) = &kept.decision.winner else { return };
        if self.decision.verdict != Ruling::Undecided
            || self.stopped.iter().any(|stop| stop.arm == *winner)
            || !self.allows(&kept, current)
        {
            return;
        }
        self.findings.insert(
            0,
            Finding {
                kind: "kept_verdict",
                text: format!("The verdict is that of epoch {}, and stands.", epoch.number),
                evidence: format!(
                    "Only the shares have changed since. The figures are of epoch {}, and would \
                     not settle it alone.",
                    self.epoch
                ),
            },
        );
        for arm in &mut self.arms {
            let at = epoch.arms.iter().position(|earlier| earlier.name == arm.arm.name);
            arm.comparison = at.and_then(|at| *kept.comparisons.get(at)?);
        }
        (self.decision, self.unfair) = (kept.decision, false);
    }

    /// A verdict that rested on `may_differ` does not outlast it, nor a win the winner's answers.
    fn allows(&self, kept: &Kept, epoch: &Epoch) -> bool {
        let winner = kept.decision.winner.as_ref();
        let arm = epoch.arms.iter().find(|arm| Some(&arm.name) == winner).or(epoch.arms.first());
        let mut favoured =
            self.arms.iter().filter(|it| winner.is_none_or(|name| it.arm.name == *name));
        arm.is_none_or(|arm| !fairness::has_unfair_facts(epoch, &arm.facts))
            && favoured.all(|arm| arm.worse_on.is_empty())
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
        let mut kept = Self::deserialize(epoch.verdicts.get(&journals)?).ok()?;
        // Release 0.2 stored none.
        if kept.decision.headline.is_empty() {
            kept.decision.headline.clone_from(&kept.decision.summary);
        }
        Some(kept)
    }
}
