use std::time::Duration;

/// Each power of two is cut into 2^6 buckets, so a bucket's middle is within 0.8% of its values.
const PRECISION_BITS: u32 = 6;
/// The bucket of `u32::MAX` microseconds, about 71 minutes. Longer gaps count as that long.
const LAST_BUCKET: u16 = bucket_of(u32::MAX);

/// The gaps between the chunks of a stream: a sparse histogram and the exact total.
///
/// The bucket numbering is part of the journal's format.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gaps {
    /// `(bucket, count)` in rising bucket order.
    buckets: Vec<(u16, u32)>,
    total: Duration,
}

impl Gaps {
    /// How many buckets there can be.
    pub const BUCKETS: usize = LAST_BUCKET as usize + 1;

    /// `None` unless the buckets are in range and strictly rising.
    pub fn from_parts(buckets: Vec<(u16, u32)>, total: Duration) -> Option<Self> {
        let valid = buckets.is_sorted_by(|a, b| a.0 < b.0)
            && buckets.last().is_none_or(|last| last.0 <= LAST_BUCKET);
        valid.then_some(Self { buckets, total })
    }

    pub fn record(&mut self, gap: Duration) {
        self.total += gap;
        self.count(Self::bucket_for(gap), 1);
    }

    pub fn add(&mut self, other: &Self) {
        self.total += other.total;
        other.buckets.iter().for_each(|&(bucket, count)| self.count(bucket, count));
    }

    fn count(&mut self, bucket: u16, count: u32) {
        match self.buckets.binary_search_by_key(&bucket, |entry| entry.0) {
            Ok(at) => self.buckets[at].1 = self.buckets[at].1.saturating_add(count),
            Err(at) => self.buckets.insert(at, (bucket, count)),
        }
    }

    pub fn buckets(&self) -> &[(u16, u32)] {
        &self.buckets
    }

    pub fn total(&self) -> Duration {
        self.total
    }

    pub fn bucket_for(gap: Duration) -> u16 {
        bucket_of(u32::try_from(gap.as_micros()).unwrap_or(u32::MAX))
    }

    /// The gap that stands for a bucket: its middle.
    pub fn value_of(bucket: u16) -> Duration {
        let bucket = u32::from(bucket.min(LAST_BUCKET));
        let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
        let lowest = u64::from(bucket - (shift << PRECISION_BITS)) << shift;
        Duration::from_micros(lowest + ((1 << shift) >> 1))
    }
}

const fn bucket_of(micros: u32) -> u16 {
    let shift = (u32::BITS - micros.leading_zeros()).saturating_sub(PRECISION_BITS + 1);
    ((shift << PRECISION_BITS) + (micros >> shift)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_within_one_percent_of_its_gaps() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let micros = rng.u32(..) >> rng.u32(..32);
            let kept = Gaps::value_of(bucket_of(micros)).as_micros() as f64;
            assert!((kept - f64::from(micros)).abs() <= f64::from(micros) * 0.008, "{micros}");
        }
    }

    #[test]
    fn bucket_numbers_never_change() {
        let buckets = [0, 127, 128, 20_000, u32::MAX].map(bucket_of);
        assert_eq!(buckets, [0, 127, 128, 590, 1727]);
    }

    #[test]
    fn like_gaps_share_a_bucket_and_the_total_is_exact() {
        let mut gaps = Gaps::default();
        for micros in [20_001, 5, 20_002] {
            gaps.record(Duration::from_micros(micros));
        }
        assert_eq!(gaps.buckets(), [(5, 1), (590, 2)]);
        assert_eq!(gaps.total(), Duration::from_micros(40_008));
    }
}
