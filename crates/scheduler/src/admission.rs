//! Which conversations are in the working set: those whose prompts stay in the engines' caches.
//!
//! An agent sends its whole conversation again at each turn. Once the agents' conversations do not
//! all fit in KV memory, each evicts the next one's cache, and throughput falls. So each deployment
//! has *places* only for the conversations that fit it, its *residents*. The others are *held* at the
//! start of a turn until there is room, or until they are due to take the place of a resident.
//!
//! - [`working_set`] follows each turn, and decides which are held and for how long.
//! - [`places`] knows who is where, what fits, and who gives way, by the tenants' [`shares`].
//! - [`registry`] tells by its [`fingerprint`] which [`conversation`] a request continues.
//! - [`habits`] learns how soon clients come back, which tells agents from other clients.

mod conversation;
mod fingerprint;
mod habits;
mod places;
mod registry;
mod residents;
mod shares;
mod working_set;

use tailwise_core::Moment;

use crate::fleet::{Backend, Fleet, Pool};
use crate::id::PoolId;
use crate::settings::Settings;
pub(crate) use conversation::ConversationId;
pub(crate) use residents::Neighbours;
pub(crate) use working_set::{Admission, Release, WorkingSet};

/// All that a working set reads: its pool, at one moment.
#[derive(Clone, Copy)]
pub(crate) struct PoolState<'a> {
    pub now: Moment,
    pub settings: &'a Settings,
    pub pool: &'a Pool,
    /// Those of the whole fleet.
    pub backends: &'a [Backend],
}

impl<'a> PoolState<'a> {
    pub fn new(now: Moment, settings: &'a Settings, fleet: &'a Fleet, pool: PoolId) -> Self {
        Self { now, settings, pool: fleet.pool(pool), backends: fleet.backends() }
    }

    /// The tokens that the deployment with this index can keep cached, unless that is only a guess.
    fn memory(&self, deployment: usize) -> Option<f64> {
        self.pool.deployments[deployment].memory(self.backends)
    }
}
