//! Notices when a deployment has become slower than it used to be.

use super::MICROSECOND;
use super::speed::{MAX_OUTLIER, Speed, Work};

/// Work that takes this many times as long as usual sets `slowed`, and under this many clears it.
/// The gap keeps the flag from flapping.
const SLOWED_ABOVE: f64 = 1.5;
const RECOVERED_BELOW: f64 = 1.2;
/// The speed needs this many samples before it is steady enough to be a baseline.
const SAMPLES_BEFORE_BASELINE: u32 = 30;
/// While the speed is normal, the baseline is renewed this often, to follow gradual drift.
const SAMPLES_PER_BASELINE: u32 = 100;
/// After this many samples without recovery the slowdown is permanent, and becomes the baseline.
const MAX_SLOW_SAMPLES: u32 = 10_000;
/// The ratio is averaged over this many samples, so that a few slow requests raise no alarm.
const WINDOW: f64 = 16.0;

#[derive(Debug, Default)]
pub(crate) struct Slowdown {
    baseline: Option<Box<Baseline>>,
    /// Since the baseline was last renewed.
    samples: u32,
    /// The moving average of the log of observed over usual time.
    log_ratio: f64,
    pub slowed: bool,
}

/// Two copies of the speed. The older is in use, since the newer may already include the start of
/// a slowdown.
#[derive(Debug)]
struct Baseline {
    usual: Speed,
    next: Speed,
}

impl Slowdown {
    /// How many times as long work takes as it usually does.
    pub fn factor(&self) -> f64 {
        self.log_ratio.exp()
    }

    pub fn observe(&mut self, present: &Speed, work: Work, took: f64) {
        self.samples += 1;
        let Some(baseline) = &mut self.baseline else {
            if present.samples >= SAMPLES_BEFORE_BASELINE {
                let baseline = Baseline { usual: present.clone(), next: present.clone() };
                *self = Self { baseline: Some(Box::new(baseline)), ..Self::default() };
            }
            return;
        };
        let ratio = took / baseline.usual.seconds(work).max(MICROSECOND);
        let ratio = ratio.clamp(1.0 / MAX_OUTLIER, MAX_OUTLIER);
        self.log_ratio += (ratio.ln() - self.log_ratio) / WINDOW;
        let factor = self.log_ratio.exp();
        self.slowed = factor > if self.slowed { RECOVERED_BELOW } else { SLOWED_ABOVE };
        if self.samples >= MAX_SLOW_SAMPLES {
            *self = Self::default();
        } else if self.samples >= SAMPLES_PER_BASELINE && factor < RECOVERED_BELOW {
            baseline.usual = std::mem::replace(&mut baseline.next, present.clone());
            self.samples = 0;
        }
    }
}
