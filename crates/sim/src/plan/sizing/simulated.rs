//! How many users a backend holds, on an engine that is fitted to its records and with the
//! lengths that it served.

use std::time::Duration;

use tailwise_analysis::{Report, Row};
use tailwise_core::{Outcome, Record, Verdict};
use tailwise_emulator::Profile;
use tailwise_workload::{Call, Trace};

use super::{Demand, Limit};
use crate::plan::fleet::Member;
use crate::plan::{SUPPORTED_SHARE, fit};
use crate::{Clients, Scenario};

/// In each run: enough to tell a P99, and for a queue to show.
const REQUESTS: usize = 2000;
const FIRST_GUESS: u32 = 64;
const MAX_PEOPLE: u32 = 1 << 24;
/// The search ends within one part in so many.
const PRECISION: u32 = 25;
/// One in so many of the people that a simulation holds is not counted. At that limit the engine is
/// saturated, so a fit that is slightly off turns into a queue and most requests miss.
const PEOPLE_MARGIN: u32 = 8;
/// A fit that misses a request's time by a larger share tells nothing of the backend.
const WORST_FIT: f64 = 0.25;
/// Of its requests, this share must have had the speed and the SLO that are asked for.
const LEAST_GOOD_SHARE: f64 = 0.05;

/// `None` if no engine fits its records, or they are far from the demand.
pub(super) fn limit(member: &Member, demand: Demand) -> anyhow::Result<Option<Limit>> {
    let fitted = fit(&member.name, &member.records.iter().collect::<Vec<_>>());
    let Some(fitted) = fitted.filter(|fitted| fitted.error <= WORST_FIT && !fitted.is_too_fast)
    else {
        return Ok(None);
    };
    let seen = fitted.peak_concurrency.min(fitted.profile.slots);
    let has_filled_slots = fitted.knows_slots && seen == fitted.profile.slots;
    let (trace, uncached_share) = lengths(&member.records);
    let context =
        trace.calls.iter().map(|call| call.input_tokens.saturating_add(call.output_tokens)).max();
    let mut profile = fitted.with_context(context.unwrap_or(0));
    profile.prefill_tokens_per_s /= uncached_share;
    let slo = member.slo();

    // The figures of a run, if it was good enough.
    let serve = |slots: u32, users: u32| {
        let mut scenario = Scenario::new(vec![Profile { slots, ..profile }]);
        scenario.rules.slo = slo;
        scenario.delays = vec![fitted.delay];
        scenario.clients =
            Some(Clients { count: users, think_time: demand.think_time.unwrap_or_default() });
        let records = scenario.run(&trace)?.records();
        let row = Report::from_records(&records, &[])?.total;
        let seconds: f64 = records.iter().map(|record| record.e2e.as_secs_f64()).sum();
        let is_fast = row.output_tokens as f64 >= demand.speed * seconds;
        anyhow::Ok((is_fast && row.slo_held != Some(false) && row.rejected == 0).then_some(row))
    };
    let ceiling = if demand.think_time.is_some() { MAX_PEOPLE } else { seen };
    let (least, nearest) = most_users(ceiling, |users| serve(seen, users))?;
    // A fit to an overloaded backend is as far from its limit as one to an idle backend.
    let was_good = |record: &&Record| {
        let tokens = record.output_tokens.map_or(0, |count| count.tokens);
        record.verdict != Verdict::Missed
            && f64::from(tokens) >= demand.speed * record.e2e.as_secs_f64()
    };
    let good_share =
        member.records.iter().filter(was_good).count() as f64 / member.records.len() as f64;
    if least > 0 && !has_filled_slots && good_share < LEAST_GOOD_SHARE {
        return Ok(None);
    }
    let is_limit = match demand.think_time {
        _ if has_filled_slots => true,
        None => least < seen,
        // If it ran more at once than it was seen to, would it hold clearly more?
        Some(_) => {
            serve(profile.slots.max(2 * seen), (f64::from(least) / SUPPORTED_SHARE) as u32 + 1)?
                .is_none()
        }
    };
    let most = is_limit.then_some(least);
    let (least, nearest) = match least - least / PEOPLE_MARGIN {
        fewer if demand.think_time.is_some() && fewer < least => (fewer, serve(seen, fewer)?),
        _ => (least, nearest),
    };
    Ok(Some(Limit { least, most, seen, failure: None, is_simulated: true, nearest }))
}

fn most_users(
    ceiling: u32,
    serve: impl Fn(u32) -> anyhow::Result<Option<Row>>,
) -> anyhow::Result<(u32, Option<Row>)> {
    let (mut good, mut bad, mut figures) = (0, None, None);
    loop {
        let users = match bad {
            None if good < ceiling => (good * 4).max(FIRST_GUESS).min(ceiling),
            Some(bad) if bad - good > (good / PRECISION).max(1) => u32::midpoint(good, bad),
            _ => return Ok((good, figures)),
        };
        match serve(users)? {
            Some(row) => (good, figures) = (users, Some(row)),
            None => bad = Some(users),
        }
    }
}

/// Calls with lengths drawn from the records and no prefix in common, and the share of the
/// records' prompt tokens that missed the cache.
fn lengths(records: &[Record]) -> (Trace, f64) {
    let (mut calls, mut prompts, mut uncached) = (Vec::new(), 1.0, 1.0);
    for record in records.iter().filter(|record| record.outcome == Outcome::Ok && !record.batch) {
        let Some((prompt, output)) = record.prompt_tokens.zip(record.output_tokens) else {
            continue;
        };
        prompts += f64::from(prompt.tokens);
        uncached += f64::from(fit::uncached_tokens(record).unwrap_or(0));
        let (input_tokens, output_tokens) = (prompt.tokens.max(1), output.tokens.max(1));
        calls.push(Call { at: Duration::ZERO, input_tokens, output_tokens, block_ids: Vec::new() });
    }
    let mut rng = fastrand::Rng::with_seed(0);
    let calls = (0..REQUESTS).filter_map(|_| rng.choice(&calls).cloned()).collect();
    (Trace { block_tokens: 1, calls }, uncached / prompts)
}
