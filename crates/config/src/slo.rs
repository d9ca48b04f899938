use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tailwise_core::{Slo, parse_duration};

use crate::values::{Spelt, spelt};

/// The SLO keys that one place sets: `[slo]`, a model, a tenant or `--slo`.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { ttft = \"2s\" }")]
pub struct SloPatch {
    #[serde(deserialize_with = "spelt")]
    ttft: Option<Target>,
    #[serde(deserialize_with = "spelt")]
    ttft_per_1k_tokens: Option<Allowance>,
    #[serde(deserialize_with = "spelt")]
    tpot: Option<Target>,
    #[serde(deserialize_with = "spelt")]
    e2e: Option<Target>,
    #[serde(deserialize_with = "percentile")]
    percentile: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
struct Target(Option<Duration>);

#[derive(Clone, Copy, Debug)]
struct Allowance(Duration);

impl SloPatch {
    /// Its own keys, and the rest from `under`.
    pub(crate) fn or(self, under: Self) -> Self {
        Self {
            ttft: self.ttft.or(under.ttft),
            ttft_per_1k_tokens: self.ttft_per_1k_tokens.or(under.ttft_per_1k_tokens),
            tpot: self.tpot.or(under.tpot),
            e2e: self.e2e.or(under.e2e),
            percentile: self.percentile.or(under.percentile),
        }
    }

    pub(crate) fn names_a_target(self) -> bool {
        self.ttft.or(self.tpot).or(self.e2e).is_some()
    }

    pub fn over(self, base: Slo) -> Slo {
        Slo {
            ttft: self.ttft.map_or(base.ttft, |set| set.0),
            ttft_per_1k_tokens: self
                .ttft_per_1k_tokens
                .map_or(base.ttft_per_1k_tokens, |set| set.0),
            tpot: self.tpot.map_or(base.tpot, |set| set.0),
            e2e: self.e2e.map_or(base.e2e, |set| set.0),
            percentile: self.percentile.unwrap_or(base.percentile),
        }
    }
}

/// Reads `ttft=2s,tpot=50ms`.
impl FromStr for SloPatch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut patch = Self::default();
        for pair in text.split(',') {
            match pair.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                Some(("ttft", value)) => patch.ttft = Spelt::read(value)?,
                Some(("ttft_per_1k_tokens", value)) => {
                    patch.ttft_per_1k_tokens = Spelt::read(value)?
                }
                Some(("tpot", value)) => patch.tpot = Spelt::read(value)?,
                Some(("e2e", value)) => patch.e2e = Spelt::read(value)?,
                Some(("percentile", value)) => {
                    patch.percentile = Some(checked_percentile(value.parse().ok())?);
                }
                _ => {
                    return Err(format!(
                        "{pair:?} is not a target; write KEY=VALUE, such as ttft=2s,tpot=50ms, \
                         with the keys ttft, ttft_per_1k_tokens, tpot, e2e and percentile"
                    ));
                }
            }
        }
        Ok(patch)
    }
}

impl Spelt for Target {
    const EXPECTED: &str = "a duration in quotes, such as \"2s\", or \"off\"";

    fn read(text: &str) -> Result<Self, String> {
        if text == "off" {
            return Ok(Self(None));
        }
        match parse_duration(text)? {
            Duration::ZERO => Err("no request can meet a target of zero; write \"off\"".into()),
            target => Ok(Self(Some(target))),
        }
    }
}

impl Spelt for Allowance {
    const EXPECTED: &str = Duration::EXPECTED;

    fn read(text: &str) -> Result<Self, String> {
        if text == "off" { Ok(Self(Duration::ZERO)) } else { parse_duration(text).map(Self) }
    }
}

fn percentile<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    checked_percentile(f64::deserialize(input).ok()).map(Some).map_err(D::Error::custom)
}

fn checked_percentile(number: Option<f64>) -> Result<f64, String> {
    number
        .filter(|percent| (1.0..=100.0).contains(percent))
        .ok_or_else(|| "write the percentile as a number from 1 to 100, such as 99 or 99.9".into())
}
