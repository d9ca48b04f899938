use std::str::FromStr;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use jiff::tz::Offset;
use tailwise_core::{EngineKind, Record};
use tailwise_store::journal::Grain;

/// Something to group requests by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Model,
    Backend,
    Engine,
    Tenant,
    /// The id of an API key.
    KeyId,
    User,
    Translated,
    Arm,
    Concurrency,
    PromptLength,
    Hour,
    Day,
    Month,
    /// The load that a benchmark asked for. No record has it, so it is not in [`Self::ALL`].
    Load,
}

/// Where each band of prompt lengths starts, in tokens.
const BANDS: [u32; 6] = [0, 256, 1024, 4096, 16_384, 65_536];

impl Key {
    pub const ALL: [Self; 13] = [
        Self::Model,
        Self::Backend,
        Self::Engine,
        Self::Tenant,
        Self::KeyId,
        Self::User,
        Self::Translated,
        Self::Arm,
        Self::Concurrency,
        Self::PromptLength,
        Self::Hour,
        Self::Day,
        Self::Month,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Backend => "backend",
            Self::Engine => "engine",
            Self::Tenant => "tenant",
            Self::KeyId => "key",
            Self::User => "user",
            Self::Translated => "translated",
            Self::Arm => "arm",
            Self::Concurrency => "concurrency",
            Self::PromptLength => "prompt_length",
            Self::Hour => "hour",
            Self::Day => "day",
            Self::Month => "month",
            Self::Load => "load",
        }
    }

    pub(crate) fn is_of_backend(self) -> bool {
        matches!(self, Self::Backend | Self::Engine)
    }

    pub(crate) fn is_time(self) -> bool {
        matches!(self, Self::Hour | Self::Day | Self::Month)
    }

    /// Whether rollups of that grain tell its values apart.
    pub(crate) fn is_in(self, grain: Grain) -> bool {
        match self {
            Self::Model
            | Self::Backend
            | Self::Engine
            | Self::Tenant
            | Self::Translated
            | Self::Month => true,
            Self::Hour | Self::Day => grain == Grain::Hour,
            Self::KeyId | Self::User => grain == Grain::Month,
            Self::Arm | Self::Concurrency | Self::PromptLength | Self::Load => false,
        }
    }

    /// `None` if the record has no such name, or if the key is not a name (as `hour` is not).
    pub(crate) fn name_in(self, record: &Record) -> Option<&str> {
        match self {
            Self::Model => record.model.as_deref(),
            Self::Backend => record.backend.as_deref(),
            Self::Engine => record.engine.map(EngineKind::as_str),
            Self::Tenant => record.tenant.as_deref(),
            Self::Arm => record.arm.as_deref(),
            _ => None,
        }
    }

    /// A record alone does not tell its concurrency.
    pub(crate) fn value_of(self, record: &Record, arrived_at: SystemTime) -> Value {
        let period_start = |seconds: u64| {
            let arrival = arrived_at.duration_since(UNIX_EPOCH).ok()?.as_secs();
            Timestamp::from_second((arrival - arrival % seconds).try_into().ok()?).ok()
        };
        let value = match self {
            Self::Model => record.model.clone().map(Value::Name),
            Self::Backend => record.backend.clone().map(Value::Name),
            Self::Engine => record.engine.map(Value::Engine),
            Self::Tenant => record.tenant.clone().map(Value::Name),
            Self::KeyId => record.key.clone().map(Value::Name),
            Self::User => record.user.clone().map(Value::Name),
            Self::Translated => Some(Value::Flag(record.translated)),
            Self::Arm => record.arm.clone().map(Value::Name),
            Self::Concurrency | Self::Load => None,
            Self::PromptLength => record.prompt_tokens.map(|count| {
                Value::Band(BANDS.partition_point(|&start| start <= count.tokens) - 1)
            }),
            Self::Hour => period_start(3600).map(Value::Hour),
            Self::Day => period_start(86_400).map(Value::Day),
            Self::Month => period_start(86_400).map(|day| {
                let day = Offset::UTC.to_datetime(day);
                Value::Month(day.year(), day.month())
            }),
        };
        value.unwrap_or(Value::Absent)
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Self::ALL.into_iter().find(|key| key.as_str() == text).ok_or_else(|| {
            format!("{text:?} is not a key; use any of: {}", Self::ALL.map(Self::as_str).join(", "))
        })
    }
}

/// A record's value for a key. Groups are listed in this type's order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Value {
    Name(Arc<str>),
    Engine(EngineKind),
    Flag(bool),
    Level(u32),
    /// An index into [`BANDS`].
    Band(usize),
    Hour(Timestamp),
    Day(Timestamp),
    Month(i16, i8),
    Absent,
}

impl Value {
    pub fn label(&self) -> Option<String> {
        Some(match self {
            Self::Name(name) => name.to_string(),
            Self::Engine(engine) => engine.to_string(),
            Self::Flag(flag) => flag.to_string(),
            Self::Level(level) => level.to_string(),
            Self::Band(band) => match BANDS.get(band + 1) {
                Some(next) => format!("{}-{}", BANDS[*band], next - 1),
                None => format!("{}+", BANDS[*band]),
            },
            Self::Hour(start) => start.to_string(),
            Self::Day(start) => start.strftime("%Y-%m-%d").to_string(),
            Self::Month(year, month) => format!("{year}-{month:02}"),
            Self::Absent => return None,
        })
    }
}
