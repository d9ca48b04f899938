//! Splits a request that failed over between its two backends, so that neither's figures include
//! the other's time or errors.

use tailwise_core::{Gaps, Record, Verdict};

/// One backend's share of a request, which may have failed over from one backend to another.
#[derive(Clone)]
pub enum Part {
    /// The request, without the time that other backends took to fail it.
    Last(Box<Record>),
    /// An attempt that failed. Its verdict is a miss if that is what made the request miss.
    Failed(Box<Record>),
}

impl Part {
    pub fn all_of(mut record: Box<Record>) -> impl Iterator<Item = Self> {
        let is_the_cause = record.missed_by_failover().is_some();
        let elsewhere = record.failover.clone().filter(|failover| {
            record.backend.as_ref().is_some_and(|last| *last != failover.backend)
        });
        let failed = elsewhere.map(|failover| {
            let failed = Box::new(Record {
                backend: Some(failover.backend),
                engine: Some(failover.engine),
                verdict: if is_the_cause { Verdict::Missed } else { Verdict::Excluded },
                ..*record.clone()
            });
            let verdict = record.verdict;
            record.leave_out_wait(failover.time);
            // The first token of a resumed stream, and its longest gap, are not the last backend's.
            if record.resumes > 0 {
                (record.ttft, record.tpot, record.gaps) = (None, None, Gaps::default());
                record.verdict = verdict;
            }
            // A request has one verdict, so the backends' counts add up to the total.
            if is_the_cause {
                record.verdict = Verdict::Excluded;
            }
            Self::Failed(failed)
        });
        [Self::Last(record)].into_iter().chain(failed)
    }

    pub fn record(&self) -> &Record {
        let (Self::Last(record) | Self::Failed(record)) = self;
        record
    }
}
