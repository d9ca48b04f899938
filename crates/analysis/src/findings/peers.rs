//! Whether a backend answers unlike the others of its model.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use tailwise_core::signs::{Outlier, Reading, outliers};
use tailwise_core::{Record, Sign};

use super::Finding;

/// Of one backend and model, and of all. The latest are the ones that are kept.
const MAX_CONVERSATIONS: usize = 2048;
const MAX_CONVERSATIONS_IN_ALL: usize = 1 << 17;

#[derive(Default)]
pub(crate) struct Peers {
    /// By model, then by backend.
    pools: BTreeMap<Arc<str>, BTreeMap<Arc<str>, FirstReplies>>,
    conversations: usize,
}

/// By conversation. One stays with its backend, so with its later requests a client could pick
/// the backend that gets its bad prompts.
type FirstReplies = HashMap<u64, Option<Reading>>;

impl Peers {
    /// Records must come roughly newest first.
    pub fn add(&mut self, record: &Record) {
        let Record { model: Some(model), backend: Some(backend), arm: None, .. } = record else {
            return;
        };
        let Some(conversation) = record.conversation else { return };
        let replies =
            self.pools.entry(model.clone()).or_default().entry(backend.clone()).or_default();
        let has_room =
            replies.len() < MAX_CONVERSATIONS && self.conversations < MAX_CONVERSATIONS_IN_ALL;
        if has_room || replies.contains_key(&conversation) {
            let is_new = replies.insert(conversation, Reading::in_pool(record)).is_none();
            self.conversations += usize::from(is_new);
        }
    }

    pub fn findings(self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (model, pool) in self.pools {
            let members =
                pool.into_iter().map(|(name, it)| (name, it.into_values().flatten().collect()));
            let (backends, readings): (Vec<_>, Vec<_>) = members.unzip();
            for Outlier { member, contrast } in outliers(&readings) {
                let backend = &*backends[member];
                let cause = match contrast.sign {
                    Sign::PromptCount => "They probably use different chat templates.",
                    Sign::Malformed => "Check its tool parser and its structured output.",
                    _ => "Check its chat template, stop words and sampling defaults.",
                };
                findings.push(Finding {
                    kind: "unlike_peers",
                    text: format!("{backend} answers unlike the other backends of {model}."),
                    evidence: format!(
                        "{}. {cause} tailwise verify compares them directly.",
                        contrast.describe([backend, "its peers"])
                    ),
                });
            }
        }
        findings
    }
}
