//! Token counts and chained prefix hashes.
//!
//! Only loading a tokenizer does I/O.

mod calibration;
mod characters;
mod hub;
mod measure;
mod memo;
mod shape;
mod tls;
mod tokenizer;

pub use calibration::{Calibration, Count};
pub use hub::Hub;
pub use measure::{Block, LeastTokens, Prompt};
pub use memo::{Memo, TenantMemo};
pub use tls::system_tls;
pub use tokenizer::{LoadError, Tokenizer};
