//! What is wrong with an engine, and what to change.
//!
//! `check`, `serve`, `report` and `bench` each describe what they saw as [`Subject`]s and call
//! [`diagnose`], so they apply the same rules and use the same words. There is no I/O or clock.

mod cache;
mod finding;
mod memory;
mod recent;
mod slots;
mod subject;
mod twins;
mod unlike;

use tailwise_core::EngineKind;

pub use finding::{Fault, Finding};
pub use memory::Preemptions;
pub use recent::Recent;
pub use subject::{Observation, Stream, Subject};
pub use unlike::{Defaults, Sampling, unlike_defaults};

/// The findings of each subject, in the subjects' order.
pub fn diagnose(subjects: &[Subject]) -> Vec<Vec<Finding>> {
    let judge = |(subject, twin): (&Subject, _)| {
        let faults = [
            slots::one_slot(subject),
            memory::placement(subject),
            cache::is_off(subject),
            memory::preemptions(subject),
            twin,
        ];
        let word = |(fault, evidence): (Fault, _)| {
            fault.finding(&subject.backend, subject.engine, evidence)
        };
        // A provider's machines are not the operator's to change.
        let is_own = subject.engine != EngineKind::Hosted;
        faults.into_iter().flatten().filter(|_| is_own).map(word).collect()
    };
    subjects.iter().zip(twins::slower(subjects)).map(judge).collect()
}

/// What a rule returns: a fault with its evidence.
type Found = Option<(Fault, String)>;
