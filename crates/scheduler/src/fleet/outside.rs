//! The share of a server's requests that bypass the gateway, from its count of those it has finished.

#[derive(Debug, Default)]
pub(crate) struct OutsideShare {
    last_count: Option<u32>,
    /// The replies that have ended in the ledger since that count.
    own_since: f64,
    /// Sums that decay with each request that the engine finishes.
    own: f64,
    all: f64,
}

impl OutsideShare {
    /// Zero until the engine has reported a count.
    pub fn get(&self) -> f64 {
        /// So many requests of the gateway's own are presumed, so that a few others mean little.
        const PRIOR_REQUESTS: f64 = 10.0;
        (1.0 - (self.own + PRIOR_REQUESTS) / (self.all + PRIOR_REQUESTS)).max(0.0)
    }

    pub(super) fn ended(&mut self, replies: f64) {
        self.own_since += replies;
    }

    /// `count` is since the engine started.
    pub fn reported(&mut self, count: u32) {
        /// In requests: about as many as pass through a cache before it is replaced.
        const WINDOW: f64 = 100.0;

        let own = std::mem::take(&mut self.own_since);
        if let Some(new) = self.last_count.replace(count).and_then(|last| count.checked_sub(last)) {
            let kept = (-f64::from(new) / WINDOW).exp();
            (self.own, self.all) = (self.own * kept + own, self.all * kept + f64::from(new));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_count_through_a_restart_and_back_to_none() {
        let (mut share, mut count) = (OutsideShare::default(), 5000);
        let mut after = |own: u32, outside: u32, restarts: bool| {
            count *= u32::from(!restarts);
            for _ in 0..100 {
                share.ended(own.into());
                count += own + outside;
                share.reported(count);
            }
            (share.get() * 10.0).round() / 10.0
        };
        assert_eq!([after(7, 0, false), after(7, 3, false), after(7, 0, true)], [0.0, 0.3, 0.0]);
    }
}
