//! The difference in one sign between two sets of replies, by Mantel and Haenszel's method.

use std::collections::BTreeMap;

use super::{Reading, Stratum};
use crate::Sign;

/// In standard errors. It is high because the test is repeated as replies come, for each sign.
const CLEAR: f64 = 4.0;
/// In standard errors: too much to ignore, and too little to act on.
const SUSPECT: f64 = 2.0;
/// With less weight, as of 16 replies on each side, the normal approximation does not hold.
const LEAST_WEIGHT: f64 = 8.0;
/// How far off the logarithm of a prompt count could plausibly be. For a share it is 1.
const PROMPT_COUNT_SCALE: f64 = 0.3;

/// One sign, in readings of which no two are from the same conversation.
#[derive(Clone, Debug)]
pub struct Tally {
    sign: Sign,
    strata: BTreeMap<Stratum, Sums>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    count: f64,
    values: f64,
    squares: f64,
    tolerances: f64,
}

/// One side against the other, over the strata that both have.
#[derive(Clone, Copy, Debug)]
pub struct Contrast {
    pub sign: Sign,
    /// Of each side.
    pub means: [f64; 2],
    pub counts: [u32; 2],
    tolerance: f64,
    error: f64,
    /// The difference without the tenant that adds most to it, if the rest have enough replies.
    of_other_tenants: Option<f64>,
}

impl Tally {
    pub fn of<'a>(sign: Sign, readings: impl IntoIterator<Item = &'a Reading>) -> Self {
        let mut strata = BTreeMap::<_, Sums>::new();
        for reading in readings {
            let Some(value) = reading.value(sign).map(f64::from) else { continue };
            let tolerances = reading.tolerance(sign).into();
            let one = Sums { count: 1.0, values: value, squares: value * value, tolerances };
            strata.entry(reading.stratum).or_default().add(one, 1.0);
        }
        Self { sign, strata }
    }

    /// `None` while the two have too few replies to like requests.
    pub fn against(&self, other: &Self) -> Option<Contrast> {
        self.contrast(|stratum, _| other.strata.get(stratum).copied())
    }

    /// The same, against the rest of a `whole` that it is part of.
    pub(super) fn against_rest_of(&self, whole: &Self) -> Option<Contrast> {
        self.contrast(|stratum, own| {
            let mut rest = *whole.strata.get(stratum)?;
            rest.add(own, -1.0);
            Some(rest).filter(|rest| rest.count > 0.0)
        })
    }

    /// `times` is -1 to take it out again.
    pub(super) fn add(&mut self, other: &Self, times: f64) {
        for (stratum, sums) in &other.strata {
            self.strata.entry(*stratum).or_default().add(*sums, times);
        }
    }

    fn contrast(&self, other: impl Fn(&Stratum, Sums) -> Option<Sums>) -> Option<Contrast> {
        let (mut means, mut counts, mut variance, mut tolerance) = ([0.0; 2], [0; 2], 0.0, 0.0);
        // Each tenant's weight, and its weighted difference.
        let mut tenants = BTreeMap::<u32, (f64, f64)>::new();
        for (stratum, &own) in &self.strata {
            let Some(other) = other(stratum, own) else { continue };
            let mut both = own;
            both.add(other, 1.0);
            let weight = own.count * other.count / both.count;
            for (side, sums) in [own, other].into_iter().enumerate() {
                means[side] += weight * sums.mean();
                counts[side] += sums.count as u32;
            }
            variance += weight * (both.squares - both.values * both.mean()) / (both.count - 1.0);
            tolerance += weight * both.tolerances / both.count;
            let tenant = tenants.entry(stratum.tenant).or_default();
            *tenant = (tenant.0 + weight, tenant.1 + weight * (own.mean() - other.mean()));
        }
        let weight: f64 = tenants.values().map(|it| it.0).sum();
        if weight < LEAST_WEIGHT {
            return None;
        }
        let excess = means[0] - means[1];
        let most = tenants.values().max_by(|a, b| (a.1 * excess).total_cmp(&(b.1 * excess)))?;
        // One reply unlike any so far, or a run without a fault would look certain.
        let unseen: f64 = if self.sign == Sign::PromptCount { PROMPT_COUNT_SCALE } else { 1.0 };
        Some(Contrast {
            sign: self.sign,
            means: means.map(|sum| sum / weight),
            counts,
            tolerance: tolerance / weight,
            error: (variance.max(0.0) + unseen.powi(2)).sqrt() / weight,
            of_other_tenants: (weight - most.0 >= LEAST_WEIGHT)
                .then(|| (excess - most.1) / (weight - most.0)),
        })
    }
}

impl Sums {
    fn add(&mut self, other: Self, times: f64) {
        self.count += times * other.count;
        self.values += times * other.values;
        self.squares += times * other.squares;
        self.tolerances += times * other.tolerances;
    }

    fn mean(self) -> f64 {
        self.values / self.count
    }
}

impl Contrast {
    /// The first side's mean less the second's.
    pub fn difference(&self) -> f64 {
        self.means[0] - self.means[1]
    }

    /// The sides differ beyond doubt, in either direction.
    pub fn is_clear(&self) -> bool {
        self.is_beyond(self.tolerance, CLEAR)
    }

    pub fn is_suspect(&self) -> bool {
        self.is_beyond(self.tolerance, SUSPECT)
    }

    /// The first side is clearly the worse, by over `excess`, and other tenants do not gainsay the
    /// one that shows it most. Neither of two prompt counts is the better, so any difference counts.
    pub fn blames_first(&self, excess: f64) -> bool {
        let (least, side) = (self.tolerance.max(excess), self.difference().signum());
        (side > 0.0 || self.sign == Sign::PromptCount)
            && self.is_beyond(least, CLEAR)
            && self.of_other_tenants.is_none_or(|difference| difference * side > least)
    }

    /// The evidence, as a clause. `names` are of the two sides.
    pub fn describe(&self, [own, other]: [&str; 2]) -> String {
        let [own_count, other_count] = self.counts;
        if self.sign == Sign::PromptCount {
            let change = self.difference().exp_m1() * 100.0;
            return format!(
                "{own} counted {:.0}% {} tokens than {other} for prompts of the same length, over \
                 {own_count} and {other_count} conversations",
                change.abs(),
                if change > 0.0 { "more" } else { "fewer" }
            );
        }
        let [own_share, other_share] = self.means.map(|mean| mean * 100.0);
        format!(
            "{own_share:.0}% of the replies of {own} {}, against {other_share:.0}% of those of \
             {other}, over {own_count} and {other_count} conversations",
            self.sign.symptom()
        )
    }

    fn is_beyond(&self, least: f64, errors: f64) -> bool {
        self.difference().abs() - least > errors * self.error
    }
}
