//! The tenants and keys that were made at run time, and what each tenant has spent.
//!
//! Every replica has a copy of every row. Of two copies the one with the higher rank
//! wins, so replicas that have seen the same rows agree, in whatever order and however often they
//! saw them. A removal is a row too, which outranks all that came before it and is never deleted.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Row {
    Tenant(TenantRow),
    Key(KeyRow),
    Spend(SpendRow),
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct TenantRow {
    pub name: Arc<str>,
    /// Goes up each time that the name is used again after a removal.
    pub generation: u64,
    /// When it was changed, in nanoseconds since 1970, and above that of the row that it replaced.
    pub version: u64,
    /// The body of its `PUT`. `None` once it is removed.
    pub settings: Option<Map<String, Value>>,
}

/// Its times are in seconds since 1970.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct KeyRow {
    pub id: Arc<str>,
    #[serde(with = "in_hex")]
    pub sha256: [u8; 32],
    pub tenant: Arc<str>,
    /// It is valid for this generation of its tenant alone.
    pub generation: u64,
    pub name: Option<Arc<str>>,
    pub created_at: u64,
    pub expires_at: Option<u64>,
    pub last_used_at: Option<u64>,
    pub revoked_at: Option<u64>,
}

/// What a tenant has spent through one process. Only that process changes the row, so a total is a
/// sum of rows, and nothing is counted twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct SpendRow {
    /// A hash of its name.
    pub tenant: u64,
    /// A random number for the process.
    pub writer: u64,
    pub version: u64,
    /// Of its last change, in days since 1970.
    pub day: u64,
    /// In the day, the week and the month that `day` is in.
    pub totals: [Amount; 3],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Amount {
    pub tokens: u64,
    /// In billionths, so that sums are exact.
    pub nano_cost: u64,
}

/// A row as SQLite and Redis hold it: its name, its rank and its JSON. Ranks have a fixed number of
/// digits, so they compare as text.
pub type EncodedRow = [String; 3];

impl Row {
    pub fn is_removal(&self) -> bool {
        matches!(
            self,
            Self::Tenant(TenantRow { settings: None, .. })
                | Self::Key(KeyRow { revoked_at: Some(_), .. })
        )
    }

    pub fn encode(&self) -> EncodedRow {
        let (name, rank) = match self {
            Self::Tenant(row) => (format!("tenant:{}", row.name), row.rank()),
            Self::Key(row) => (format!("key:{}", row.id), row.rank()),
            Self::Spend(row) => (SpendRow::name(row.tenant, row.writer), [row.version, 0, 0]),
        };
        let rank = rank.map(|part| format!("{part:020}")).concat();
        [name, rank, serde_json::to_string(self).unwrap_or_default()]
    }

    pub fn decode(json: &str) -> serde_json::Result<Self> {
        serde_json::from_str(json)
    }
}

impl TenantRow {
    /// No change undoes a removal that it had not heard of, however much later it was made.
    pub fn rank(&self) -> [u64; 3] {
        [self.generation, self.settings.is_none().into(), self.version]
    }
}

impl KeyRow {
    pub fn rank(&self) -> [u64; 3] {
        [self.revoked_at.unwrap_or(0), self.last_used_at.unwrap_or(0), 0]
    }
}

impl SpendRow {
    /// What deletes a row whose periods are all over: its name, with no rank and no value.
    pub fn encode_deletion(tenant: u64, writer: u64) -> EncodedRow {
        [Self::name(tenant, writer), String::new(), String::new()]
    }

    fn name(tenant: u64, writer: u64) -> String {
        format!("spend:{tenant:x}:{writer:x}")
    }
}

mod in_hex {
    use hex::FromHex;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(hash: &[u8; 32], output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(&hex::encode(hash))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<[u8; 32], D::Error> {
        FromHex::from_hex(String::deserialize(input)?).map_err(D::Error::custom)
    }
}
