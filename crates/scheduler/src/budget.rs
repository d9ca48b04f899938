/// Each request earns a fifth of a retry, so a failing fleet sees at most 1.2 times its traffic.
const EARNED_PER_REQUEST: f64 = 0.2;
/// Enough at the start to move a full backend's requests when it dies.
const MOST_SAVED: f64 = 256.0;

#[derive(Debug)]
pub(crate) struct RetryBudget(f64);

impl Default for RetryBudget {
    fn default() -> Self {
        Self(MOST_SAVED)
    }
}

impl RetryBudget {
    pub fn earn(&mut self) {
        self.0 = (self.0 + EARNED_PER_REQUEST).min(MOST_SAVED);
    }

    pub fn spend(&mut self) -> bool {
        let affordable = self.0 >= 1.0;
        self.0 -= f64::from(affordable);
        affordable
    }
}
