//! Who is calling, and what keeps one tenant from another.

mod caller;
mod keys;

pub(crate) use caller::Caller;
pub(crate) use keys::{KeyRefusals, keys_in};
