//! When the next call arrives: at its own time, or once a client is ready to send it.

use tailwise_core::Moment;
use tailwise_workload::Call;

use crate::Clients;

pub(super) struct Arrivals {
    clients: Option<Clients>,
    thinking: u32,
    /// When the first of those is done.
    next: Option<Moment>,
    rng: fastrand::Rng,
}

impl Arrivals {
    pub fn new(clients: Option<Clients>, seed: u64) -> Self {
        let thinking = clients.map_or(0, |clients| clients.count.max(1));
        let mut arrivals =
            Self { clients, thinking, next: None, rng: fastrand::Rng::with_seed(seed) };
        arrivals.next = arrivals.first_done(Moment::ORIGIN, thinking);
        arrivals
    }

    /// `None` while every client waits for a reply.
    pub fn next(&self, call: &Call) -> Option<Moment> {
        if self.clients.is_some() { self.next } else { Some(Moment::ORIGIN + call.at) }
    }

    pub fn sent(&mut self, now: Moment) {
        self.thinking = self.thinking.saturating_sub(1);
        self.next = self.first_done(now, self.thinking);
    }

    pub fn answered(&mut self, now: Moment) {
        self.thinking += 1;
        self.next = self.next.into_iter().chain(self.first_done(now, 1)).min();
    }

    /// The least of so many exponential times is exponential too, whenever each began.
    fn first_done(&mut self, now: Moment, thinking: u32) -> Option<Moment> {
        let mean = self.clients?.think_time.checked_div(thinking)?;
        Some(now + mean.mul_f64(-(1.0 - self.rng.f64()).ln()))
    }
}
