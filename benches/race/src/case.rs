//! A fleet, a trace, and the rates at which to try them.

use std::str::FromStr;

use anyhow::{Context, ensure};
use tailwise_emulator::Profile;

/// Each ladder of rates reaches from below the peers' capacity to above tailwise's.
pub const STANDARD: [&str; 5] = [
    "mixed:chat=1.25,1.5,1.75,2,2.2,2.5,3,3.5,4,4.5,5,5.5",
    "mixed:agent=2,3,4,4.5,5,6,7,8,9,10,11,12",
    "uniform:chat=2.25,2.55,2.9,3.25,4,4.5,5,5.5,6,7",
    "uniform:agent=4,6,7,8,9,10,11.5,13,14.5,16,18",
    "uniform:short=21,24,27,30,33,36",
];

#[derive(Clone, Debug)]
pub struct Case {
    /// `FLEET:TRACE`.
    pub name: String,
    pub fleet: Vec<Profile>,
    pub trace: String,
    /// Empty if none were given.
    pub rates: Vec<f64>,
}

impl FromStr for Case {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, rates) = text.split_once('=').unzip();
        let name = name.unwrap_or(text);
        let (fleet, trace) =
            name.split_once(':').context("write FLEET:TRACE, such as mixed:chat")?;
        let standard = || STANDARD.iter().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let rates = rates.or_else(standard).into_iter().flat_map(|list| list.split(','));
        Ok(Self {
            name: name.into(),
            fleet: Profile::fleet(fleet)?,
            trace: trace.into(),
            rates: rates.map(parse_rate).collect::<Result<_, _>>()?,
        })
    }
}

pub fn parse_rate(text: &str) -> anyhow::Result<f64> {
    parse_within(text, 0.01, 10_000.0)
}

pub fn parse_within(text: &str, least: f64, most: f64) -> anyhow::Result<f64> {
    let number = text.trim().parse().unwrap_or(f64::NAN);
    ensure!((least..=most).contains(&number), "{text:?} is not a number from {least} to {most}");
    Ok(number)
}
