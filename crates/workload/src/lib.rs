//! Traffic generators and the load driver.

mod chat;
mod client;
mod driver;
mod prose;

pub use driver::{ChatLoad, InvalidLoad};
