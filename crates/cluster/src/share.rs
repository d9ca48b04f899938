//! This replica's part of each limit, which is all that it uses while Redis is down.

use std::collections::HashMap;
use std::time::Instant;

use tailwise_core::Moment;
use tailwise_scheduler::Bucket;

use crate::{Claim, Denied, Rate, Resource};

pub(crate) struct Share {
    pub replicas: u32,
    /// This replica's position among them, from zero.
    pub rank: u32,
    /// Each bucket, with the cluster-wide limit that it enforces a share of.
    buckets: HashMap<Resource, (Bucket, u32)>,
    origin: Instant,
}

impl Share {
    pub fn whole() -> Self {
        Self { replicas: 1, rank: 0, buckets: HashMap::new(), origin: Instant::now() }
    }

    /// This replica's share of `limit`. Shares add up to the limit, except that each is at least 1.
    pub fn of(&self, limit: u32) -> u32 {
        (limit / self.replicas + u32::from(self.rank < limit % self.replicas)).max(1)
    }

    pub fn judge(&mut self, claim: &Claim, held: &HashMap<Resource, u32>) -> Result<(), Denied> {
        for &rate in &claim.rates {
            // An amount larger than the whole share is admitted when the bucket is full.
            let amount = rate.amount.min(self.of(rate.per_minute).into());
            let (now, bucket) = self.bucket(rate);
            let wait = bucket.wait_for(now, amount);
            if !wait.is_zero() {
                return Err(Denied::Rate { rate, wait });
            }
        }
        for &place in &claim.places {
            let allowance = self.of(place.cap);
            if held.get(&place.resource).is_some_and(|held| *held >= allowance) {
                return Err(Denied::Full { place, allowance });
            }
        }
        claim.rates.iter().for_each(|rate| self.spend(*rate));
        Ok(())
    }

    pub fn spend(&mut self, rate: Rate) {
        let (now, bucket) = self.bucket(rate);
        bucket.spend(now, rate.amount);
    }

    /// What was spent while Redis was down and has not yet refilled, to be reported to Redis.
    pub fn take_spent(&mut self) -> Vec<Rate> {
        let now = Moment::ORIGIN + self.origin.elapsed();
        let spent = |(resource, (bucket, per_minute)): (Resource, (Bucket, u32))| Rate {
            resource,
            per_minute,
            amount: bucket.spent(now),
        };
        self.buckets.drain().map(spent).collect()
    }

    fn bucket(&mut self, rate: Rate) -> (Moment, &mut Bucket) {
        let (now, limit) = (Moment::ORIGIN + self.origin.elapsed(), self.of(rate.per_minute));
        let (bucket, whole) = self.buckets.entry(rate.resource).or_default();
        *whole = rate.per_minute;
        bucket.set_limit(now, Some(limit));
        (now, bucket)
    }
}
