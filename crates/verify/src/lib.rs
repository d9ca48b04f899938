//! `tailwise verify`: whether servers give the same answers, and if not, why.
//!
//! Each server of a [`Pool`] is sent the same `prompts`. Its `answers` stay in memory, where
//! `judge` compares them with the reference's. A [`Report`] holds figures and causes, and no text
//! of a prompt or a reply.

mod answers;
mod cause;
mod gap;
mod judge;
mod pool;
mod prompts;
mod reply;
mod report;
mod session;

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use tailwise_workload::Prompt;
use tokio::sync::Mutex;

use answers::Answers;
pub use pool::{Pool, Target};
use report::PoolReport;
pub use report::{Report, Verdict};

/// In nats. On SmolLM2-135M, one file under other kernels or another engine has a gap of 0.08 to
/// 0.09, and the mildest fault that was tried, a 4-bit KV cache, has 0.26 or more.
pub const DEFAULT_TOLERANCE: f64 = 0.15;

pub struct Settings {
    /// The largest gap that counts as the same, in nats.
    pub tolerance: f64,
    /// For each request.
    pub timeout: Duration,
    /// Sent besides the built-in ones.
    pub own_prompts: Vec<Prompt>,
    /// The output limit for `own_prompts`.
    pub max_tokens: u32,
}

/// `unreachable` says of each backend that could be placed in no pool, why not.
pub async fn verify(pools: &[Pool], unreachable: Vec<String>, settings: &Settings) -> Report {
    // One model at a time on each server, since loading one may evict another.
    let members = pools.iter().flat_map(|pool| &pool.members);
    let turns: &HashMap<_, _> =
        &members.map(|member| (member.backend.url.to_string(), Mutex::new(()))).collect();
    let reports = pools.iter().map(|pool| async move {
        let answers = pool.members.iter().map(|member| async move {
            let _turn = turns[&member.backend.url.to_string()].lock().await;
            Answers::collect(pool, member, settings).await
        });
        PoolReport::new(pool, &join_all(answers).await, settings)
    });
    Report::new(join_all(reports).await, unreachable, settings.tolerance)
}
