use std::fmt;
use std::str::FromStr;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tailwise_workload::random::log_normal;

const MOST_TOKENS: u32 = 1 << 20;
/// Of the log-normal. About 1% of draws are over three times the median, and 1% under a third.
const SIGMA: f64 = 0.5;

/// How many tokens a prompt or a reply has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(into = "String", try_from = "String")]
pub enum Lengths {
    /// Evenly from the first to the second.
    Between(u32, u32),
    /// Log-normal around this median.
    Around(u32),
}

impl Lengths {
    pub(crate) fn draw(self, rng: &mut Rng) -> u32 {
        match self {
            Self::Between(least, most) => rng.u32(least..=most),
            Self::Around(median) => {
                (log_normal(rng, median.into(), SIGMA).round() as u32).clamp(1, MOST_TOKENS)
            }
        }
    }
}

impl FromStr for Lengths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = |text: &str| {
            text.trim().parse().ok().filter(|tokens| (1..=MOST_TOKENS).contains(tokens))
        };
        let (least, most) = text.split_once("..").unwrap_or((text, text));
        let lengths = match text.strip_prefix("lognormal:") {
            Some(median) => count(median).map(Self::Around),
            None => count(least)
                .zip(count(most))
                .filter(|(a, b)| a <= b)
                .map(|(a, b)| Self::Between(a, b)),
        };
        lengths.ok_or_else(|| {
            format!("write 512, 256..1024 or lognormal:512, with lengths from 1 to {MOST_TOKENS}")
        })
    }
}

impl fmt::Display for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Between(least, most) if least == most => write!(f, "{least}"),
            Self::Between(least, most) => write!(f, "{least}..{most}"),
            Self::Around(median) => write!(f, "lognormal:{median}"),
        }
    }
}

impl TryFrom<String> for Lengths {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Lengths> for String {
    fn from(lengths: Lengths) -> Self {
        lengths.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_survives_a_file_and_draws_what_it_says() {
        for (text, least, median, most) in
            [("7", 7, 7, 7), ("10..20", 10, 15, 20), ("lognormal:100", 10, 100, 900)]
        {
            let (lengths, mut rng): (Lengths, _) = (text.parse().unwrap(), Rng::with_seed(1));
            let mut drawn: Vec<_> = (0..5000).map(|_| lengths.draw(&mut rng)).collect();
            drawn.sort_unstable();
            assert_eq!(lengths.to_string(), text);
            assert!(
                drawn[0] >= least
                    && drawn[4999] <= most
                    && drawn[2500].abs_diff(median) <= median / 30
            );
        }
        assert!(
            ["0", "9..3", "lognormal:", "1.5", ""]
                .iter()
                .all(|text| text.parse::<Lengths>().is_err())
        );
    }
}
