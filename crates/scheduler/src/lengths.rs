//! How long replies are.

/// Two buckets for each doubling, up to 65,536 tokens.
pub(crate) const BUCKETS: usize = 33;
/// About how many replies are remembered.
const MEMORY: f64 = 2000.0;
/// How many replies the prior, spread evenly up to 1,024 tokens, counts as.
const PRIOR_REPLIES: f64 = 10.0;
const PRIOR_BUCKETS: f64 = 20.0;
/// The share of replies that count as unusually long.
const TAIL: f64 = 0.01;
/// One reply moves the mean as if it were at most this many times a long one.
const OUTLIER: f64 = 4.0;

#[derive(Clone, Debug)]
pub(crate) struct Lengths {
    /// The share of replies that are longer than each bucket's edge.
    pub longer: [f64; BUCKETS],
    pub mean: f64,
    pub replies: f64,
}

impl Default for Lengths {
    fn default() -> Self {
        let longer = std::array::from_fn(|bucket| (1.0 - bucket as f64 / PRIOR_BUCKETS).max(0.0));
        Self { longer, mean: 200.0, replies: PRIOR_REPLIES }
    }
}

impl Lengths {
    /// The histogram bounds the mean, so one that is far over it was spoilt by an outlier.
    pub fn restored(longer: [f64; BUCKETS], mean: f64) -> Self {
        let within = |(bucket, share): (usize, &f64)| share * (edge(bucket + 1) - edge(bucket));
        let most = 1.0 + longer.iter().enumerate().map(within).sum::<f64>();
        match (0.0..=OUTLIER * most).contains(&mean) {
            true => Self { longer, mean, replies: 100.0 },
            false => Self::default(),
        }
    }

    /// Nearly all replies are shorter.
    pub fn long(&self) -> f64 {
        edge(self.longer.iter().position(|share| *share <= TAIL).unwrap_or(BUCKETS - 1))
    }

    pub fn learn(&mut self, tokens: u32) {
        let counted =
            f64::from(tokens).min(OUTLIER * self.long().max(edge(PRIOR_BUCKETS as usize)));
        self.replies = (self.replies + 1.0).min(MEMORY);
        let position = position(tokens.into());
        for (bucket, share) in self.longer.iter_mut().enumerate() {
            *share += (f64::from(position > bucket as f64) - *share) / self.replies;
        }
        self.mean +=
            (counted - self.mean) / (self.replies - PRIOR_REPLIES / 2.0).min(MEMORY / 10.0);
    }

    pub fn share_longer_than(&self, tokens: f64) -> f64 {
        let position = position(tokens).min(BUCKETS as f64 - 1.001);
        let (bucket, within) = (position as usize, position.fract());
        self.longer[bucket] * (1.0 - within) + self.longer[bucket + 1] * within
    }

    /// The chance that a reply with `so_far` tokens ends after `least` more and within `most`.
    pub fn ends_between(&self, so_far: f64, least: f64, most: f64) -> f64 {
        let alive = self.share_longer_than(so_far);
        let outlasting = if least > 0.0 { self.share_longer_than(so_far + least) } else { alive };
        ((outlasting - self.share_longer_than(so_far + most)) / alive.max(1e-3)).clamp(0.0, 1.0)
    }
}

/// In tokens.
fn edge(bucket: usize) -> f64 {
    (bucket as f64 / 2.0).exp2()
}

fn position(tokens: f64) -> f64 {
    f64::from(2.0 * (tokens.max(1.0) as f32).log2())
}
