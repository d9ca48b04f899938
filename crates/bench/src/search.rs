//! The search for the highest rate that holds the SLO: it doubles or halves, and then bisects.

use serde::{Deserialize, Serialize};

const PRECISION: f64 = 1.05;
const MAX_PROBES: u32 = 16;
/// How many times it halves the first rate before it gives up.
const MAX_HALVINGS: u32 = 5;

/// One repeat's. The true rate lies between the two.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Search {
    pub target: String,
    pub held: Option<f64>,
    pub failed: Option<f64>,
    probes: u32,
}

impl Search {
    pub fn of(target: &str) -> Self {
        Self { target: target.into(), ..Self::default() }
    }

    pub fn next_rate(&self, first: f64) -> Option<f64> {
        let rate = match (self.held, self.failed) {
            _ if self.probes >= MAX_PROBES => return None,
            (None, None) => first,
            (Some(held), None) => held * 2.0,
            (None, Some(failed)) if self.probes <= MAX_HALVINGS => failed / 2.0,
            (Some(held), Some(failed)) if failed / held > PRECISION => (held * failed).sqrt(),
            _ => return None,
        };
        // Three digits, so that it reads well and repeats meet at the same rates.
        let scale = 10f64.powf(2.0 - rate.log10().floor());
        Some((rate * scale).round() / scale)
    }

    pub fn note(&mut self, rate: f64, held: bool) {
        *(if held { &mut self.held } else { &mut self.failed }) = Some(rate);
        self.probes += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_closes_in_from_either_side_and_gives_up_on_a_hopeless_target() {
        for (capacity, is_found) in [(0.7, true), (9.0, true), (900.0, true), (0.0, false)] {
            let mut search = Search::default();
            while let Some(rate) = search.next_rate(8.0) {
                search.note(rate, rate <= capacity);
            }
            assert_eq!(search.held.is_some_and(|held| capacity / held <= PRECISION), is_found);
        }
    }
}
