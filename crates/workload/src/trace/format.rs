//! The formats of trace files: what each calls its fields, and how it counts time.

use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};

use super::Call;
use super::rows::Row;

const MAX_TOKENS: u32 = 1 << 24;
/// The years 2001 to 2096, in seconds since 1970.
const UNIX_SECONDS: Range<f64> = 1e9..4e9;

/// What a timestamp counts, where it is a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeUnit {
    Seconds,
    Milliseconds,
    Microseconds,
}

pub(super) struct Format {
    pub name: &'static str,
    /// The time, the prompt's tokens, the reply's, and any other field that tells the format.
    fields: &'static [&'static str],
    /// `None` for dates.
    pub unit: Option<TimeUnit>,
    /// Tokens for each of `hash_ids`; `None` if that is left to the rows.
    pub block_tokens: Option<u32>,
    /// A row with no output is a request that failed, and says nothing of a reply's length.
    lists_failures: bool,
}

/// A request whose time is not yet known in seconds, since the unit may depend on later rows.
pub(super) struct Entry {
    /// The timestamp as a number. Zero if it was a date, which is then already in the call.
    pub ticks: f64,
    /// The timestamp is written as `2.0` or `2.5`, and not as `2`.
    pub is_decimal: bool,
    pub call: Call,
}

pub(super) const MOONCAKE: Format = Format {
    name: "Mooncake",
    fields: &["timestamp", "input_length", "output_length"],
    unit: Some(TimeUnit::Milliseconds),
    block_tokens: None,
    lists_failures: false,
};

/// A file has the first of these whose fields are all in its first row.
const FORMATS: [Format; 6] = [
    Format {
        name: "Azure",
        fields: &["TIMESTAMP", "ContextTokens", "GeneratedTokens"],
        unit: None,
        ..MOONCAKE
    },
    Format {
        name: "Bailian",
        fields: &["timestamp", "input_length", "output_length", "chat_id", "parent_chat_id"],
        unit: Some(TimeUnit::Seconds),
        block_tokens: Some(16),
        ..MOONCAKE
    },
    MOONCAKE,
    Format {
        name: "BurstGPT",
        fields: &["Timestamp", "Request tokens", "Response tokens"],
        unit: Some(TimeUnit::Seconds),
        lists_failures: true,
        ..MOONCAKE
    },
    Format {
        name: "Vidur",
        fields: &["arrived_at", "num_prefill_tokens", "num_decode_tokens"],
        unit: Some(TimeUnit::Seconds),
        ..MOONCAKE
    },
    Format {
        name: "Tailwise records",
        fields: &["arrived_at", "prompt_tokens", "output_tokens"],
        unit: None,
        lists_failures: true,
        ..MOONCAKE
    },
];

impl Format {
    pub fn of(row: &Row<'_>) -> Result<&'static Self, String> {
        let fits = |format: &&Self| format.fields.iter().all(|name| row.get(name).is_some());
        FORMATS.iter().find(fits).ok_or_else(|| {
            let known =
                FORMATS.map(|format| format!("{} ({})", format.name, format.fields.join(", ")));
            format!(
                "this is no JSON row or CSV header with the fields of a trace: {}",
                known.join(", ")
            )
        })
    }

    /// `None` for a row that has nothing to replay.
    pub fn entry(&self, row: &Row<'_>) -> Result<Option<Entry>, String> {
        let field = |at: usize| {
            row.get(self.fields[at]).ok_or_else(|| format!("it has no {}", self.fields[at]))
        };
        let length = |at: usize| match field(at)? {
            "" | "null" if self.lists_failures => Ok(0),
            text => tokens(text),
        };
        let (ticks, at) = match self.unit {
            Some(_) => (ticks(field(0)?)?, Duration::ZERO),
            None => (0.0, since_1970(field(0)?)?),
        };
        let (input_tokens, output_tokens) = (length(1)?, length(2)?);
        if input_tokens == 0 || (output_tokens == 0 && self.lists_failures) {
            return Ok(None);
        }
        let block_ids = match row.get("hash_ids") {
            None | Some("" | "null") => Vec::new(),
            Some(text) => block_ids(text).ok_or("hash_ids is not a list of whole numbers")?,
        };
        let call = Call { at, input_tokens, output_tokens: output_tokens.max(1), block_ids };
        let is_decimal = ticks.fract() != 0.0 || field(0)?.contains('.');
        Ok(Some(Entry { ticks, is_decimal, call }))
    }
}

fn tokens(text: &str) -> Result<u32, String> {
    // A spreadsheet may write a thousand as 1.000.
    let may_be_thousands = text.strip_suffix(".000").is_some_and(|lead| lead.len() <= 3);
    let is_count =
        |count: &f64| count.fract() == 0.0 && (0.0..=f64::from(MAX_TOKENS)).contains(count);
    let count = text.parse().ok().filter(|count| is_count(count) && !may_be_thousands);
    count
        .map(|count: f64| count as u32)
        .ok_or_else(|| format!("{text:?} is not a whole number of tokens up to {MAX_TOKENS}"))
}

fn ticks(text: &str) -> Result<f64, String> {
    let ticks = text.parse().ok().filter(|ticks| Duration::try_from_secs_f64(*ticks).is_ok());
    ticks.ok_or_else(|| format!("{text:?} is not a time such as 1500 or 1.5, from zero up"))
}

fn since_1970(text: &str) -> Result<Duration, String> {
    const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
    let dashed = text.replace('/', "-");
    let with_offset = dashed.parse().map(jiff::Timestamp::as_duration);
    with_offset
        .or_else(|_| dashed.parse().map(|civil: DateTime| civil.duration_since(EPOCH)))
        .and_then(Duration::try_from)
        .map_err(|_| format!("{text:?} is not a time such as 2023-11-16 18:15:46.68"))
}

fn block_ids(text: &str) -> Option<Vec<u64>> {
    let id = |number: &serde_json::Number| {
        let whole = || number.as_f64().filter(|id| id.fract() == 0.0).map(|id| id as i64);
        number.as_u64().or_else(|| number.as_i64().or_else(whole).map(i64::cast_unsigned))
    };
    serde_json::from_str::<Vec<_>>(text).ok()?.iter().map(id).collect()
}

impl TimeUnit {
    /// The unit in which this is a Unix time of our age, if there is one.
    pub(super) fn of_unix_time(ticks: f64) -> Option<Self> {
        let units = [Self::Seconds, Self::Milliseconds, Self::Microseconds];
        units.into_iter().find(|unit| UNIX_SECONDS.contains(&(ticks / unit.in_a_second())))
    }

    pub(super) fn duration(self, ticks: f64) -> Duration {
        Duration::from_secs_f64(ticks / self.in_a_second())
    }

    fn in_a_second(self) -> f64 {
        match self {
            Self::Seconds => 1.0,
            Self::Milliseconds => 1e3,
            Self::Microseconds => 1e6,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Seconds => "seconds",
            Self::Milliseconds => "milliseconds",
            Self::Microseconds => "microseconds",
        }
    }
}

impl FromStr for TimeUnit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "s" => Ok(Self::Seconds),
            "ms" => Ok(Self::Milliseconds),
            "us" => Ok(Self::Microseconds),
            _ => Err("write s, ms or us"),
        }
    }
}
