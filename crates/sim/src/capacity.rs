use tailwise_emulator::InvalidProfile;
use tailwise_workload::Trace;

use crate::Scenario;

const LOWEST_RATE: f64 = 1e-3;
const HIGHEST_RATE: f64 = 1e5;
const PRECISION: f64 = 1.02;

/// The highest mean rate, in requests a second and to within 2%, at which the SLO's percentile
/// of requests meets it; zero if not even a hundredth of `guess` does. The search starts at `guess`.
pub fn capacity(scenario: &Scenario, trace: &Trace, guess: f64) -> Result<f64, InvalidProfile> {
    let holds = |rate: f64| {
        let results = scenario.run(&trace.at_rate(rate))?;
        Ok(results.attainment() * 100.0 >= scenario.rules.slo.percentile)
    };
    let (mut good, mut bad): (Option<f64>, Option<f64>) = (None, None);
    loop {
        let rate = match (good, bad) {
            (None, None) => guess.clamp(LOWEST_RATE, HIGHEST_RATE),
            (Some(good), None) if good < HIGHEST_RATE => good * 1.4,
            (None, Some(bad)) if bad > LOWEST_RATE.max(guess / 100.0) => bad / 1.4,
            (Some(good), Some(bad)) if bad / good > PRECISION => (good * bad).sqrt(),
            _ => return Ok(good.unwrap_or(0.0)),
        };
        *(if holds(rate)? { &mut good } else { &mut bad }) = Some(rate);
    }
}
