//! The distributions that generated traffic is drawn from.
//!
//! A bench result stores only its seed, so `tailwise bench rerun` depends on the values that these
//! give for it. Another algorithm, such as `rand_distr`'s, would change them.

use std::f64::consts::TAU;

use fastrand::Rng;

/// The gap between two arrivals of a Poisson process, by inverting its distribution function.
pub fn exponential(rng: &mut Rng, mean: f64) -> f64 {
    -mean * (1.0 - rng.f64()).ln()
}

/// By the Box-Muller transform. `sigma` is the standard deviation of the logarithm.
pub fn log_normal(rng: &mut Rng, median: f64, sigma: f64) -> f64 {
    let normal = exponential(rng, 2.0).sqrt() * (TAU * rng.f64()).cos();
    median * (sigma * normal).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails if these formulas or `fastrand` change what released results were measured with.
    #[test]
    fn a_seed_gives_the_values_that_it_always_has() {
        let rng = &mut Rng::with_seed(7);
        let drawn = [(); 3].map(|()| [log_normal(rng, 100.0, 0.5), exponential(rng, 1000.0)]);
        assert_eq!(
            drawn.map(|pair| pair.map(f64::round)),
            [[116.0, 1267.0], [153.0, 181.0], [210.0, 149.0]]
        );
    }
}
