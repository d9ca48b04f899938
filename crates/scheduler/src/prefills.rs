//! Whether a backend works through prompts in turn, as one GPU does, or side by side, as a
//! balancer over many servers does.

use crate::Offer;
use crate::speed::Work;

/// How many timings in a row it takes to find that they overlap, and that they no longer do.
const PROOFS: [u32; 2] = [3, 2];
/// After this many first tokens that could not tell, prompts are let overlap to see.
const SAMPLES_BEFORE_TEST: u32 = 2000;

#[derive(Debug)]
pub(crate) struct Prefills {
    pub overlap: bool,
    /// Timings in a row that say otherwise.
    objections: u32,
    /// Those that have said the same since the last test.
    agreements: u32,
    untold: u32,
}

impl Prefills {
    /// A test costs a little, so an engine that states its memory, and so is one, gets none at first.
    pub fn of(offer: &Offer) -> Self {
        let untold = if offer.kv_tokens.is_some() { 0 } else { SAMPLES_BEFORE_TEST };
        Self { overlap: false, objections: 0, agreements: 0, untold }
    }

    pub fn in_the_way(&self, others: Work) -> Work {
        if self.overlap { Work::default() } else { others }
    }

    /// Holding every request until the last prefill is done would never show the difference.
    pub fn is_due_a_test(&self) -> bool {
        self.untold >= SAMPLES_BEFORE_TEST
    }

    pub fn is_in_doubt(&self) -> bool {
        self.objections > 0 && self.agreements < PROOFS[0]
    }

    /// A first token `took` this long. Alone it would have taken `own`, give or take the share
    /// `error`, and there were `ahead` seconds of other prompts.
    pub fn observe(&mut self, took: f64, own: f64, ahead: f64, error: f64) {
        let delayed_by = (took - own) / ahead.max(1e-9);
        // One that is far quicker even than alone was a cache hit.
        let is_telling = ahead >= own * (2.0 * error).max(0.4) && took >= own / 2.0;
        if !is_telling || (1.0 / 3.0..2.0 / 3.0).contains(&delayed_by) {
            self.untold = self.untold.saturating_add(1);
            return;
        }
        let overlapped = delayed_by < 0.5;
        let earlier = if self.is_due_a_test() { 0 } else { self.agreements };
        self.agreements = earlier.saturating_add((overlapped == self.overlap).into());
        self.untold = 0;
        self.objections = if overlapped == self.overlap { 0 } else { self.objections + 1 };
        if self.objections >= PROOFS[usize::from(self.overlap)] {
            (self.overlap, self.objections) = (overlapped, 0);
        }
    }
}
