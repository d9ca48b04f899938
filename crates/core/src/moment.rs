use std::ops::Add;
use std::time::Duration;

/// A point in real or virtual time, as the distance from an origin that the caller picks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(Duration);

impl Moment {
    pub const ORIGIN: Self = Self(Duration::ZERO);

    /// Negative if `other` is later.
    pub fn seconds_after(self, other: Self) -> f64 {
        self.0.as_secs_f64() - other.0.as_secs_f64()
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}
