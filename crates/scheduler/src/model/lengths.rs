//! The distribution of reply lengths.

/// Two buckets for each doubling, up to 65,536 tokens.
const BUCKETS: usize = 33;
const BUCKETS_PER_DOUBLING: f64 = 2.0;
/// The prior spreads replies evenly over this many buckets, which reach 1,024 tokens.
const PRIOR_BUCKETS: f64 = 20.0;
/// How many replies the prior counts as: few, so that real ones soon outweigh it.
const PRIOR_REPLIES: f64 = 10.0;
/// In the mean, a reply counts as at most this many times a long one, so that a runaway generation
/// cannot spoil it.
const MAX_OUTLIER: f64 = 4.0;

#[derive(Clone, Debug)]
pub(crate) struct ReplyLengths {
    /// The share of replies that are longer than each bucket's lower edge.
    pub longer: [f64; BUCKETS],
    /// In tokens.
    pub mean: f64,
    /// How many replies the histogram stands for.
    replies: f64,
}

impl Default for ReplyLengths {
    fn default() -> Self {
        /// A chat reply of a few paragraphs.
        const PRIOR_MEAN_TOKENS: f64 = 200.0;
        let longer = std::array::from_fn(|bucket| (1.0 - bucket as f64 / PRIOR_BUCKETS).max(0.0));
        Self { longer, mean: PRIOR_MEAN_TOKENS, replies: PRIOR_REPLIES }
    }
}

impl ReplyLengths {
    /// Starts from stored figures. The histogram bounds the mean, so a mean far above that bound
    /// was spoilt by an outlier, and both are dropped.
    pub fn restored(longer: [f64; BUCKETS], mean: f64) -> Self {
        /// How many replies stored figures count as, since traffic may have changed meanwhile.
        const RESTORED_REPLIES: f64 = 100.0;
        let within = |(bucket, share): (usize, &f64)| share * (edge(bucket + 1) - edge(bucket));
        let bound = 1.0 + longer.iter().enumerate().map(within).sum::<f64>();
        if (0.0..=MAX_OUTLIER * bound).contains(&mean) {
            Self { longer, mean, replies: RESTORED_REPLIES }
        } else {
            Self::default()
        }
    }

    /// The length of a long reply, in tokens: the 99th percentile.
    pub fn long(&self) -> f64 {
        const SHARE_LONGER: f64 = 0.01;
        edge(self.longer.iter().position(|share| *share <= SHARE_LONGER).unwrap_or(BUCKETS - 1))
    }

    pub fn learn(&mut self, tokens: u32) {
        /// The histogram averages over this many replies, so that about 20 make up its last 1%.
        const HISTOGRAM_WINDOW: f64 = 2000.0;
        /// The mean needs fewer replies, and so follows a change of traffic sooner.
        const MEAN_WINDOW: f64 = 200.0;
        /// For the same reason, the prior counts as fewer replies in the mean.
        const PRIOR_REPLIES_LEFT_OUT: f64 = PRIOR_REPLIES / 2.0;

        let counted =
            f64::from(tokens).min(MAX_OUTLIER * self.long().max(edge(PRIOR_BUCKETS as usize)));
        self.replies = (self.replies + 1.0).min(HISTOGRAM_WINDOW);
        let position = position(tokens.into());
        for (bucket, share) in self.longer.iter_mut().enumerate() {
            *share += (f64::from(position > bucket as f64) - *share) / self.replies;
        }
        self.mean +=
            (counted - self.mean) / (self.replies - PRIOR_REPLIES_LEFT_OUT).min(MEAN_WINDOW);
    }

    pub fn share_longer_than(&self, tokens: f64) -> f64 {
        /// Just under the last edge, so that there is a next bucket to interpolate with.
        const LAST_POSITION: f64 = BUCKETS as f64 - 1.001;
        let position = position(tokens).min(LAST_POSITION);
        let (bucket, within) = (position as usize, position.fract());
        self.longer[bucket] * (1.0 - within) + self.longer[bucket + 1] * within
    }

    /// The chance that a reply with `so_far` tokens ends after `least` more and within `most` more.
    pub fn ends_between(&self, so_far: f64, least: f64, most: f64) -> f64 {
        /// A floor for the divisor, since a reply can be longer than all that were seen.
        const MIN_SHARE: f64 = 1e-3;
        let alive = self.share_longer_than(so_far);
        let outlasting = if least > 0.0 { self.share_longer_than(so_far + least) } else { alive };
        ((outlasting - self.share_longer_than(so_far + most)) / alive.max(MIN_SHARE))
            .clamp(0.0, 1.0)
    }
}

/// A bucket's lower edge, in tokens.
fn edge(bucket: usize) -> f64 {
    (bucket as f64 / BUCKETS_PER_DOUBLING).exp2()
}

/// The inverse of [`edge`], with a fraction.
fn position(tokens: f64) -> f64 {
    BUCKETS_PER_DOUBLING * f64::from((tokens.max(1.0) as f32).log2())
}
