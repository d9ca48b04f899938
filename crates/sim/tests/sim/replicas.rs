use tailwise_sim::{Replicas, Scenario};
use tailwise_workload::Pattern;

use crate::{run, scenario};

/// The rate is just past one gateway's capacity, where misses rise steeply with it.
#[test]
fn three_replicas_carry_95_percent_of_what_one_gateway_does() {
    let missed = |count, rate| {
        let of_seed = |seed| {
            let replicas = Scenario { seed, replicas: Replicas::of(count), ..scenario("uniform") };
            1.0 - run(&replicas, Pattern::NoReuse, 1200, rate).attainment()
        };
        (0..2).map(of_seed).sum::<f64>() / 2.0
    };
    let (alone, together) = (missed(1, 19.0), missed(3, 0.95 * 19.0));
    assert!(alone > 0.005 && together <= alone, "{together} against {alone}");
}
