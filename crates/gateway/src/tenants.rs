//! Who is calling, what it may spend, and what keeps one tenant from another.

mod accounts;
mod budget;
mod caller;
mod directory;
mod end_user;
mod keys;
mod meter;
mod registry;

pub(crate) use accounts::amount;
pub(crate) use budget::{BudgetStatus, Spending};
pub(crate) use caller::Caller;
pub use directory::Key;
pub(crate) use directory::NewKey;
pub(crate) use end_user::end_user;
pub(crate) use keys::{KeyRefusals, keys_in};
pub(crate) use meter::{Meter, Reading};
pub(crate) use registry::Registry;

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
