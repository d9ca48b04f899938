//! A backend's `cost_per_hour`.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

pub(crate) fn per_hour<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let cost = f64::deserialize(input).ok().filter(|cost| cost.is_finite() && *cost >= 0.0);
    let fix = "write a number that is 0 or more, with no currency, such as 2.5";
    cost.map(Some).ok_or_else(|| D::Error::custom(fix))
}
