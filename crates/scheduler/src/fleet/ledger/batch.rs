//! What the ledger knows of batch work, and of the interactive runs that it could hold up.

use tailwise_core::Moment;

use super::{Ledger, Run};
use crate::id::Ticket;
use crate::model::{MICROSECOND, Speed};

/// A batch run whose client has had nothing yet, so that it can be cancelled and run again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Preemptible {
    pub ticket: Ticket,
    /// It has been told to go, and has not yet.
    pub is_preempted: bool,
    pub prompt_tokens: u32,
    pub kv_held: u32,
    /// For how many more seconds its prefill keeps others from starting.
    pub prefill_left: f64,
    /// For how long it has run.
    pub seconds: f64,
}

impl Run {
    fn is_preemptible(&self) -> bool {
        self.gives_way && self.timing.first_token.is_none()
    }
}

impl Ledger {
    pub fn has_preemptible(&self) -> bool {
        self.runs().any(Run::is_preemptible)
    }

    /// The prompt tokens of its batch work that has no deadline, and so gives way.
    pub fn backfill_tokens(&self) -> f64 {
        let backfill = self.runs().filter(|run| run.gives_way);
        backfill.map(|run| f64::from(run.timing.prompt_tokens + run.sampled_chunks)).sum()
    }

    /// The newest first, since those have the least work to lose.
    pub fn preemptible(&self, now: Moment) -> impl Iterator<Item = Preemptible> {
        let runs = self.runs.iter().filter(|(_, run)| run.is_preemptible());
        let preemptible = |(ticket, run): (&Ticket, &Run)| Preemptible {
            ticket: *ticket,
            is_preempted: run.is_preempted,
            prompt_tokens: run.timing.prompt_tokens,
            kv_held: run.kv_held(),
            prefill_left: self.prefill_left(now, *ticket, run),
            seconds: now.seconds_after(run.timing.started),
        };
        let mut runs: Vec<_> = runs.map(preemptible).collect();
        runs.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
        runs.into_iter()
    }

    pub fn preempt(&mut self, ticket: Ticket) {
        if let Some(run) = self.run_mut(ticket) {
            run.is_preempted = true;
        }
    }

    pub fn is_preempted(&self, ticket: Ticket) -> bool {
        self.run(ticket).is_some_and(|run| run.is_preempted)
    }

    /// Call it before a cancelled run ends, as the engine drops what is left of its prefill.
    pub fn cancel_prefill(&mut self, now: Moment, ticket: Ticket) {
        let Some(run) = self.run(ticket) else { return };
        let left = self.prefill_left(now, ticket, run);
        let undone = run.timing.prefill().scaled(left / run.occupancy.max(MICROSECOND));
        if !run.streams {
            self.totals.prefill = self.totals.prefill - undone;
        }
        self.pending_ends_at -= left;
    }

    fn prefill_left(&self, now: Moment, ticket: Ticket, run: &Run) -> f64 {
        let is_pending = run.streams || self.unseen_prefills.iter().any(|it| it.ticket == ticket);
        let until_first_token = run.expected_ttft - now.seconds_after(run.timing.started);
        if is_pending { until_first_token.min(run.occupancy).max(0.0) } else { 0.0 }
    }

    /// For how many seconds the interactive replies that do not stream could stall, and meet their
    /// deadlines. Their progress is inferred from the time that prefills have left for decoding.
    pub fn least_unseen_slack(&self, now: Moment, speed: &Speed, step: f64) -> f64 {
        let slack = |run: &Run| {
            let (first_token_due, time_per_token) = run.deadline?;
            let prefills = self.totals.prefill - run.marks.totals.prefill + run.timing.prefill();
            let prefilling = speed.seconds(prefills + run.timing.prefill_ahead);
            let elapsed = now.seconds_after(run.timing.started);
            let tokens = (elapsed - prefilling).max(0.0) / step.max(MICROSECOND);
            let due = first_token_due.seconds_after(run.timing.started) + tokens * time_per_token;
            Some(due - elapsed.max(prefilling))
        };
        let interactive = self.runs().filter(|run| !run.charge.is_batch);
        interactive.filter_map(slack).fold(f64::INFINITY, f64::min)
    }
}
