//! Readers for single values. Each error says how to write the value.

use std::fmt;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error, Visitor};
use tailwise_core::{EngineKind, Metric, OnOverload, Policy, Priority, parse_duration};

/// A value that the config file gives as a string.
pub(crate) trait Spelt: Sized {
    const EXPECTED: &str;

    fn read(text: &str) -> Result<Self, String>;
}

pub(crate) fn spelt<'de, D: Deserializer<'de>, T: Spelt>(input: D) -> Result<T, D::Error> {
    struct Reader<T>(PhantomData<T>);

    impl<T: Spelt> Visitor<'_> for Reader<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(T::EXPECTED)
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            T::read(text).map_err(E::custom)
        }
    }

    input.deserialize_str(Reader(PhantomData))
}

impl<T: Spelt> Spelt for Option<T> {
    const EXPECTED: &str = T::EXPECTED;

    fn read(text: &str) -> Result<Self, String> {
        T::read(text).map(Some)
    }
}

impl Spelt for Duration {
    const EXPECTED: &str = "a duration in quotes, such as \"2s\"";

    fn read(text: &str) -> Result<Self, String> {
        parse_duration(text)
    }
}

impl Spelt for SocketAddr {
    const EXPECTED: &str = "an address in quotes, such as \"127.0.0.1:8099\"";

    fn read(text: &str) -> Result<Self, String> {
        parse_address(text)
    }
}

macro_rules! spelt_by_name {
    ($($kind:ty = $expected:literal,)+) => {$(
        impl Spelt for $kind {
            const EXPECTED: &str = $expected;

            fn read(text: &str) -> Result<Self, String> {
                text.parse()
            }
        }
    )+};
}

spelt_by_name! {
    Auth = "\"keys\" or \"none\"",
    LogFormat = "\"text\" or \"json\"",
    Metric = "a metric in quotes, such as \"ttft\"",
    OnOverload = "\"defer\" or \"reject\"",
    Policy = "a policy in quotes, such as \"slo\"",
    Priority = "\"interactive\" or \"batch\"",
    Translate = "\"auto\", \"always\" or \"never\"",
}

impl Spelt for EngineKind {
    const EXPECTED: &str = "an engine in quotes, such as \"vllm\"";

    fn read(text: &str) -> Result<Self, String> {
        if text == "llama.cpp" { Ok(Self::LlamaCpp) } else { text.parse() }
    }
}

/// Who may call the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    /// Anyone. A tenant's key still names its tenant.
    None,
    Keys,
}

impl FromStr for Auth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "none" => Ok(Self::None),
            "keys" => Ok(Self::Keys),
            _ => Err(format!("{text:?} is not a kind of auth; use \"keys\" or \"none\"")),
        }
    }
}

/// When a backend gets Messages and Responses as chat completions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Translate {
    /// If it lacks the route, or the route refuses the request.
    #[default]
    Auto,
    Always,
    Never,
}

impl FromStr for Translate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err(format!("{text:?} is not one of: auto, always, never")),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(format!("{text:?} is not a log format; use \"text\" or \"json\"")),
        }
    }
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    text.replacen("localhost:", "127.0.0.1:", 1).parse().map_err(|_| {
        format!("{text:?} is not an address; write an IP and a port, such as \"127.0.0.1:8099\"")
    })
}

pub(crate) fn timeout<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    Some(spelt(input)?)
        .filter(|span: &Duration| !span.is_zero())
        .ok_or_else(|| D::Error::custom("must be longer than zero"))
}

/// A whole number from `LEAST` up.
pub(crate) fn count<'de, const LEAST: u32, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: From<u32>,
{
    let number = i64::deserialize(input).ok().and_then(|number| u32::try_from(number).ok());
    number.filter(|number| *number >= LEAST).map(T::from).ok_or_else(|| {
        D::Error::custom(format!(
            "write a whole number from {LEAST} to {}, without quotes",
            u32::MAX
        ))
    })
}

pub(crate) fn size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(untagged)]
    enum Size {
        Bytes(u64),
        Text(String),
    }

    let bytes = match Size::deserialize(input) {
        Ok(Size::Bytes(bytes)) => Some(bytes),
        Ok(Size::Text(text)) => text.parse().ok().map(|size: bytesize::ByteSize| size.as_u64()),
        Err(_) => None,
    };
    bytes
        .filter(|bytes| *bytes > 0)
        .ok_or_else(|| D::Error::custom("write a size above zero, such as \"64MiB\" or \"500kB\""))
}
