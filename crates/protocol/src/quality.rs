//! Signs of a wrong answer.

mod schema;

pub use schema::fits_schema;
