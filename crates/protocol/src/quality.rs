//! Signs of a wrong answer. A little of a reply is held while it runs, and judged once at its end.

mod expected;
mod opening;
mod output;
mod schema;
mod text;

pub use expected::Expected;
pub use opening::Opening;
pub(crate) use output::Channel;
pub use output::Output;
pub use schema::fits_schema;
