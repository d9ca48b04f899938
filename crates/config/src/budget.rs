//! A tenant's `budget`, and a model's `price`.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::values::{Spelt, spelt};

/// Spend is counted in billionths, in 64 bits, which holds 18 times this much.
const MAX_COST: f64 = 1e9;
const TOKENS_PER_PRICE: f64 = 1e6;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { cost = 200, period = \"month\" }")]
pub struct Budget {
    #[serde(default, deserialize_with = "tokens")]
    pub tokens: Option<u64>,
    #[serde(default, deserialize_with = "money")]
    pub cost: Option<f64>,
    #[serde(deserialize_with = "spelt")]
    pub period: Period,
}

/// Of the calendar, in UTC. A week starts on Monday.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Day,
    Week,
    Month,
}

/// For a million tokens, in the operator's currency.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { input = 0.10, output = 0.40 }")]
pub struct Price {
    #[serde(deserialize_with = "money")]
    pub input: f64,
    #[serde(default, deserialize_with = "money")]
    cached_input: Option<f64>,
    #[serde(deserialize_with = "money")]
    pub output: f64,
}

impl Period {
    pub const ALL: [Self; 3] = [Self::Day, Self::Week, Self::Month];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        }
    }
}

impl Spelt for Period {
    const EXPECTED: &str = "\"day\", \"week\" or \"month\"";

    fn read(text: &str) -> Result<Self, String> {
        let period = Self::ALL.into_iter().find(|period| period.as_str() == text);
        period.ok_or_else(|| format!("use {}", Self::EXPECTED))
    }
}

impl Price {
    /// `cached` is a part of `prompt`.
    pub fn of(&self, prompt: u32, cached: u32, output: u32) -> f64 {
        let cached = cached.min(prompt);
        let sum = f64::from(prompt - cached) * self.input
            + f64::from(cached) * self.cached_input.unwrap_or(self.input)
            + f64::from(output) * self.output;
        sum / TOKENS_PER_PRICE
    }
}

fn tokens<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let fix = |_| D::Error::custom("write a whole number of tokens, without quotes");
    u64::deserialize(input).map(Some).map_err(fix)
}

fn money<'de, D: Deserializer<'de>, T: From<f64>>(input: D) -> Result<T, D::Error> {
    let amount = f64::deserialize(input).ok().filter(|amount| (0.0..=MAX_COST).contains(amount));
    let fix = || D::Error::custom(format!("write a number from 0 to {MAX_COST}, without quotes"));
    amount.map(T::from).ok_or_else(fix)
}
