//! A server is probed once, however many data-parallel ranks it has. This passes what was found on
//! to each of them.

use std::sync::Arc;

use tailwise_engines::{Facts, Load, ProbeError, read_load, read_rank_loads};
use tailwise_router::Report;
use tailwise_scheduler::Health;

use super::Fleet;
use crate::snapshot::Backend;

impl Fleet {
    /// Returns whether they are news.
    pub(super) fn keep_facts(&self, backend: &Backend, facts: &Facts) -> bool {
        let ranks_before = backend.server.facts.read().as_ref().map_or(1, |facts| facts.ranks);
        let mut is_news = backend.set_facts(facts.clone());
        for other in self.other_ranks(backend) {
            is_news |= other.set_facts(facts.clone());
        }
        if facts.ranks != ranks_before {
            self.ranks_changed.notify_one();
        }
        is_news
    }

    pub(super) fn publish_ranks(self: &Arc<Self>, backend: &Backend) {
        self.publish(backend);
        self.other_ranks(backend).for_each(|other| self.publish(&other));
    }

    pub(super) fn report_probe(&self, ranks: &[Arc<Backend>], result: &Result<(), ProbeError>) {
        let is_second_timeout = matches!(result, Err(ProbeError::Timeout(_)))
            && ranks.iter().any(|rank| rank.server.condition.has_timed_out());
        ranks.iter().for_each(|rank| rank.server.condition.probed(result));
        let report = |rank: &&Arc<Backend>| match result {
            Ok(()) => self.router.report(rank.id, Report::ProbePassed),
            Err(ProbeError::Timeout(_)) => self.router.report(rank.id, Report::ProbeTimedOut),
            // Neither says anything of the backend's health.
            Err(ProbeError::NotAsked(_) | ProbeError::Status(_, 429)) => {}
            Err(_) => self.router.report(rank.id, Report::ProbeFailed),
        };
        let status = self.router.status();
        let (busy, idle): (Vec<_>, Vec<_>) =
            ranks.iter().partition(|rank| status.backend(rank.id).in_flight > 0);
        busy.iter().for_each(report);
        // Timeouts take down only a backend that gives no output. An idle rank has none to give, so
        // it stays up for as long as a busy one does.
        if !is_second_timeout || busy.iter().all(|rank| status.health(rank.id) == Health::Down) {
            idle.iter().for_each(report);
        }
    }

    fn other_ranks(&self, backend: &Backend) -> impl Iterator<Item = Arc<Backend>> {
        let ranks = self.snapshot().ranks_of(backend.id).into_iter();
        // Its id may be another server's by now.
        ranks.filter(|it| it.id != backend.id && it.server_identity == backend.server_identity)
    }
}

/// One for each of the backends at this one's address, or none if the engine reports no load.
pub(super) async fn read_loads(backend: &Backend) -> Result<Vec<Load>, ProbeError> {
    let (prober, engine) = (backend.prober(), backend.engine());
    match backend.rank {
        Some(_) => read_rank_loads(&prober, engine).await,
        None => read_load(&prober, engine).await.map(Vec::from_iter),
    }
}
