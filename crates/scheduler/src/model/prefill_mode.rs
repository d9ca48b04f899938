//! Whether a backend prefills prompts one after another, as one GPU does, or concurrently, as a
//! load balancer over many servers does.

use std::ops::Range;

use super::NANOSECOND;
use super::speed::Work;

/// How many timings in a row must show concurrent prefills, and how many undo that finding. It
/// takes more to make it, because the scheduler then stops holding requests for that backend.
const TIMINGS_TO_FIND_CONCURRENT: u32 = 3;
const TIMINGS_TO_FIND_SERIAL: u32 = 2;
/// After this many inconclusive first tokens, a prompt is sent early as a test. A test can delay
/// its request, so they are rare.
const SAMPLES_BETWEEN_TESTS: u32 = 2000;

#[derive(Debug)]
pub(crate) struct PrefillMode {
    pub is_concurrent: bool,
    /// Timings in a row that contradict `is_concurrent`.
    contradictions: u32,
    /// Timings that have confirmed it since the last test.
    confirmations: u32,
    /// First tokens since the last one that showed either.
    inconclusive: u32,
}

impl PrefillMode {
    /// Presumes serial prefills. Unless the backend is known to be one engine, a test is due at once.
    pub fn new(is_one_engine: bool) -> Self {
        let inconclusive = if is_one_engine { 0 } else { SAMPLES_BETWEEN_TESTS };
        Self { is_concurrent: false, contradictions: 0, confirmations: 0, inconclusive }
    }

    /// The part of other requests' prefill that delays a request.
    pub fn blocking(&self, others: Work) -> Work {
        if self.is_concurrent { Work::default() } else { others }
    }

    /// Whether to send a prompt before the one ahead is done. If every request were held until
    /// then, the two modes would look alike for ever.
    pub fn is_test_due(&self) -> bool {
        self.inconclusive >= SAMPLES_BETWEEN_TESTS
    }

    pub fn is_uncertain(&self) -> bool {
        self.contradictions > 0 && self.confirmations < TIMINGS_TO_FIND_CONCURRENT
    }

    /// A first token `took` this long. Alone it would have taken `alone`, give or take the share
    /// `error`, and there were `ahead` seconds of other prompts.
    pub fn observe(&mut self, took: f64, alone: f64, ahead: f64, error: f64) {
        /// To stand out from noise, the prefill ahead must be this many typical errors long, and
        /// at least this share of the request's own time.
        const MIN_ERRORS_AHEAD: f64 = 2.0;
        const MIN_SHARE_AHEAD: f64 = 0.4;
        /// A first token in under this share of its own time was a cache hit.
        const CACHE_HIT_SHARE: f64 = 0.5;
        /// A delay of none of the prefill ahead means concurrent, and of all of it serial. These
        /// shares are near neither.
        const AMBIGUOUS: Range<f64> = 1.0 / 3.0..2.0 / 3.0;

        let delayed_by = (took - alone) / ahead.max(NANOSECOND);
        let is_measurable = ahead >= alone * (MIN_ERRORS_AHEAD * error).max(MIN_SHARE_AHEAD)
            && took >= alone * CACHE_HIT_SHARE;
        if !is_measurable || AMBIGUOUS.contains(&delayed_by) {
            self.inconclusive = self.inconclusive.saturating_add(1);
            return;
        }
        let was_concurrent = delayed_by < AMBIGUOUS.start;
        let confirms = was_concurrent == self.is_concurrent;
        let earlier = if self.is_test_due() { 0 } else { self.confirmations };
        self.confirmations = earlier.saturating_add(confirms.into());
        self.inconclusive = 0;
        self.contradictions = if confirms { 0 } else { self.contradictions + 1 };
        let needed =
            if self.is_concurrent { TIMINGS_TO_FIND_SERIAL } else { TIMINGS_TO_FIND_CONCURRENT };
        if self.contradictions >= needed {
            (self.is_concurrent, self.contradictions) = (was_concurrent, 0);
        }
    }
}
