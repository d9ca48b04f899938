//! What must outlast a restart. A change is on the disk when its call returns.

mod edits;
mod experiments;
mod rollout;
mod secrets;
mod table;

pub use edits::{AddedBackend, Drain, KeysRequired, RemovedBackend};
pub use experiments::{ArmFacts, Epoch, EpochArm, InService, Log, Question, Stop};
pub use rollout::{LeftOut, Ramp, Rollout};
pub use secrets::Sealed;
pub use table::{Entry, State};
