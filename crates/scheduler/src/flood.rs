//! Which of a pool's tenants send more than can be served, and so make way for the modest ones.

use tailwise_core::{Moment, Priority};

use crate::TenantId;
use crate::pool::Pool;
use crate::queue::Line;

/// For how many TTFT targets room is kept for a modest tenant after its last request.
const ROOM_KEPT_TARGETS: f64 = 30.0;

/// Who has lately started a request.
#[derive(Debug, Default)]
pub(crate) struct Floods {
    /// The last two modest tenants, newest first: one of them may be the one that now floods.
    modest: [Option<(TenantId, Moment)>; 2],
    last_immodest: Option<(TenantId, Moment)>,
}

impl Pool {
    pub fn is_flooded_by(&self, line: &Line) -> bool {
        let backlog = line.len() as f64 * self.service_time.as_secs_f64();
        line.is_overloaded() || backlog > self.patience() * f64::from(self.queue.running().max(1))
    }

    pub fn makes_way(&self, now: Moment, tenant: TenantId) -> bool {
        let is_recent = |at| now.seconds_after(at) < self.patience() * ROOM_KEPT_TARGETS;
        let mut others = self.floods.modest.iter().flatten().filter(|(other, _)| *other != tenant);
        others.any(|(other, at)| is_recent(*at) && self.is_modest(*other))
            && !self.is_modest(tenant)
            && !(self.is_interactive(tenant) && self.queue.is_behind(tenant))
    }

    /// What it takes comes out of a flood: it is modest beside one, or has had less than its share.
    pub fn shelters(&self, now: Moment, tenant: TenantId) -> bool {
        let is_recent = |(other, at)| other != tenant && now.seconds_after(at) < self.memory();
        match self.is_modest(tenant) {
            true => self.floods.last_immodest.is_some_and(is_recent),
            false => self.queue.is_behind(tenant),
        }
    }

    pub fn note_start_by(&mut self, now: Moment, tenant: TenantId) {
        if self.is_modest(tenant) {
            let other =
                self.floods.modest.into_iter().flatten().find(|(other, _)| *other != tenant);
            self.floods.modest = [Some((tenant, now)), other];
        } else {
            self.floods.last_immodest = Some((tenant, now));
        }
    }

    fn is_modest(&self, tenant: TenantId) -> bool {
        self.is_interactive(tenant)
            && self.queue.line(tenant).is_none_or(|it| !self.is_flooded_by(it))
    }

    pub fn is_interactive(&self, tenant: TenantId) -> bool {
        self.queue.line(tenant).is_none_or(|line| line.share.priority == Priority::Interactive)
    }
}
