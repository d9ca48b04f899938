//! Notices when a backend has become slower than it used to be.

use crate::speed::{Speed, Work};

const SLOWED_AT: f64 = 1.5;
const RECOVERED_AT: f64 = 1.2;
/// Samples before there is a usual speed at all.
const SETTLING: u32 = 30;
/// How often the usual speed is brought up to date while all is well. The copy from the period
/// before is used, so that a slowdown that has just begun is not in it.
const REFRESH: u32 = 100;
/// After this many slow samples, slow is the usual speed.
const RESIGNATION: u32 = 10_000;

#[derive(Debug, Default)]
pub(crate) struct Slowdown {
    usual: Option<Box<[Speed; 2]>>,
    samples: u32,
    log_ratio: f64,
    pub slowed: bool,
}

impl Slowdown {
    /// How many times longer work takes than it usually does.
    pub fn factor(&self) -> f64 {
        self.log_ratio.exp()
    }

    pub fn observe(&mut self, present: &Speed, work: Work, took: f64) {
        self.samples += 1;
        let Some(usual) = &mut self.usual else {
            if present.samples >= SETTLING {
                *self = Self {
                    usual: Some(Box::new([present.clone(), present.clone()])),
                    ..Self::default()
                };
            }
            return;
        };
        let ratio = (took / usual[0].seconds(work).max(1e-6)).clamp(1.0 / 3.0, 3.0);
        self.log_ratio += (ratio.ln() - self.log_ratio) / 16.0;
        let factor = self.log_ratio.exp();
        self.slowed = factor > if self.slowed { RECOVERED_AT } else { SLOWED_AT };
        if self.samples >= RESIGNATION {
            *self = Self::default();
        } else if self.samples >= REFRESH && factor < RECOVERED_AT {
            usual.swap(0, 1);
            usual[1] = present.clone();
            self.samples = 0;
        }
    }
}
