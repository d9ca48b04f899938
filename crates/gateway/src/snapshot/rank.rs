//! One data-parallel rank of a server, which is routed to as a backend of its own.

use std::sync::Arc;

use tailwise_config::Backend;

#[derive(Clone)]
pub(crate) struct Rank {
    /// From 0.
    pub index: u32,
    pub count: u32,
    /// The whole server, as the config has it.
    pub whole: Arc<Backend>,
}

impl Rank {
    /// What stands between the server's name and the index, in a rank's name.
    pub const INFIX: &str = "/rank";

    /// The config's sizes and price are the whole server's, so the ranks' parts add up to them.
    pub(super) fn spec(&self) -> Backend {
        let Self { index, count, whole } = self;
        let part = |all: u32| all / count + u32::from(*index < all % count);
        Backend {
            name: format!("{}{}{index}", whole.name, Self::INFIX),
            group: Some(whole.entry().to_owned()),
            slots: whole.slots.map(part),
            kv_tokens: whole.kv_tokens.map(part),
            cost_per_hour: whole.cost_per_hour.map(|all| all / f64::from(*count)),
            ..Backend::clone(whole)
        }
    }
}
