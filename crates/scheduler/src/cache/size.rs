//! The size of an engine's prefix cache: as it is stated, and as its hits show it to be.

use super::index::PrefixIndex;

/// What an engine's prefix cache is said to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSize {
    Tokens(u32),
    /// The last prompt of each slot.
    PerSlot,
}

impl CacheSize {
    /// For a server that states no size: about what a 24 GB card holds beside a small model.
    pub const PRESUMED: Self = Self::Tokens(262_144);
}

/// A cache's real size over its stated size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheScale(f64);

impl CacheScale {
    pub const AS_STATED: Self = Self(1.0);
    /// Other traffic can take most of a cache, and offloading to host memory can multiply it.
    const MIN: f64 = 0.1;
    const MAX: f64 = 16.0;

    pub fn new(scale: f64) -> Self {
        Self(if scale.is_nan() { Self::MIN } else { scale.clamp(Self::MIN, Self::MAX) })
    }

    pub fn get(self) -> f64 {
        self.0
    }

    /// The real size, unless the cache is not measured in tokens.
    pub fn tokens(self, stated: CacheSize) -> Option<u64> {
        match stated {
            CacheSize::Tokens(tokens) => Some((f64::from(tokens) * self.0) as u64),
            CacheSize::PerSlot => None,
        }
    }

    /// Call it for each request whose hit is not reported. Timings show misses but no unexpected
    /// hits, so the size would otherwise only ever fall.
    pub fn recover(&mut self) {
        /// Eight requests make up for one miss.
        const STEP: f64 = 1.01;
        self.0 = self.0.max((self.0 * STEP).min(1.0));
    }

    /// The engine had `cached` tokens of a prompt, where `index` had `expected` that many.
    pub fn learn(
        &mut self,
        stated: CacheSize,
        index: &PrefixIndex,
        prompt_tokens: u32,
        expected: u32,
        cached: u32,
    ) {
        /// Block sizes and chat templates explain a difference of up to this many tokens, or up to
        /// the prompt divided by this.
        const TOLERANCE_TOKENS: u32 = 512;
        const TOLERANCE_DIVISOR: u32 = 8;
        /// The factor by which one surprise moves the scale. Nine of them double or halve it.
        const STEP: f64 = 1.08;
        /// A hit of less than the expected one divided by this shows that blocks were evicted.
        const MISS_DIVISOR: u32 = 2;

        if cached.abs_diff(expected) < TOLERANCE_TOKENS.max(prompt_tokens / TOLERANCE_DIVISOR) {
            return;
        }
        // An unexpected hit shows a larger cache only if the index has dropped blocks for room.
        let is_half_full = self.tokens(stated).is_some_and(|size| index.tokens() > size / 2);
        // The index and the engine evict in slightly different orders, so hits are off both ways at
        // the true size too. Growth beyond the stated size is therefore slow, and any shortfall
        // counts against it.
        let is_beyond_stated = self.0 >= 1.0;
        if cached > expected && index.has_evicted() && is_half_full {
            *self = Self::new(self.0 * if is_beyond_stated { STEP.sqrt() } else { STEP });
        } else if cached < expected / MISS_DIVISOR {
            *self = Self::new(self.0 * (1.0 / STEP));
        } else if cached < expected && is_beyond_stated {
            self.0 = (self.0 / STEP).max(1.0);
        }
    }
}
