//! What operators change through the admin API, and what a restart must not undo.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Entry, Sealed};

/// By the backend's name.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct AddedBackend {
    /// Which config it was added to.
    pub config: String,
    /// The body of its `PUT`, without its secrets.
    pub settings: Map<String, Value>,
    /// The rest of that body, by key.
    pub secrets: BTreeMap<String, Sealed>,
}

/// By the backend's name.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct RemovedBackend {
    /// Which config it was removed from.
    pub config: String,
}

/// By the backend's URL.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Drain {
    /// Which config it was drained in.
    pub config: String,
}

/// By the listener's name. Once a listener has required keys, it keeps doing so until a config
/// opens it explicitly.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct KeysRequired {}

impl Entry for AddedBackend {
    const KIND: &'static str = "added_backend";
}

impl Entry for RemovedBackend {
    const KIND: &'static str = "removed_backend";
}

impl Entry for Drain {
    const KIND: &'static str = "drain";
}

impl Entry for KeysRequired {
    const KIND: &'static str = "keys_required";
}
