//! What must outlast a restart.

mod history;

pub use history::{ArmFacts, Epoch, EpochArm, History, Log, Stop};
