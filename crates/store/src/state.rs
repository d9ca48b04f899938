//! What must outlast a restart. A change is on the disk when its call returns.

mod audit;
mod database;
mod edits;
mod experiments;
mod rollout;
mod secrets;
mod spend_file;
mod table;
mod tenant_rows;
mod tenants;

pub use audit::{AuditEntry, AuditLog, Change};
pub use database::Durability;
pub use edits::{AddedBackend, Drain, KeysRequired, RemovedBackend};
pub use experiments::{ArmFacts, Epoch, EpochArm, InService, Log, Question, Stop};
pub use rollout::{LeftOut, Ramp, Rollout};
pub use secrets::Sealed;
pub use spend_file::{Orphans, SpendFile};
pub use table::{Entry, State};
pub use tenant_rows::{Amount, EncodedRow, KeyRow, Row, SpendRow, TenantRow};
pub use tenants::TenantsDb;
