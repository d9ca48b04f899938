//! What each tenant has spent in the current day, week and month, through every process.

use dashmap::DashMap;
use jiff::Timestamp;
use jiff::tz::Offset;
use tailwise_config::Period;
use tailwise_store::state::{Amount, SpendRow};

pub(super) const DAY_SECONDS: u64 = 86_400;
pub(super) const NANOS_PER_UNIT: f64 = 1e9;
/// A row is deleted when it is this many days old. That is a month and some more, so that a replica
/// whose clock is ahead deletes nothing that another still counts.
const MAX_AGE_DAYS: u64 = 40;
/// 1 January 1970 was this many days after a Monday.
const FIRST_WEEKDAY: u64 = 3;

pub(super) struct Accounts {
    /// This process.
    writer: u64,
    /// By tenant, a row for each process that has served it lately.
    rows: DashMap<u64, Vec<SpendRow>, foldhash::fast::RandomState>,
}

impl Accounts {
    pub fn new() -> Self {
        Self { writer: fastrand::u64(..), rows: DashMap::default() }
    }

    /// Replaces what a request was charged `before` with what it has used `now`, and passes this
    /// process's row to `save`. No other charge to the tenant comes between.
    pub fn charge(
        &self,
        tenant: u64,
        today: u64,
        [before, now]: [Amount; 2],
        save: impl FnOnce(&SpendRow),
    ) {
        let mut rows = self.rows.entry(tenant).or_default();
        let row = row_of(&mut rows, tenant, self.writer);
        row.totals = Period::ALL.map(|period| replaced(total_of(row, period, today), before, now));
        (row.day, row.version) = (today, row.version + 1);
        save(row);
    }

    pub fn spent(&self, tenant: u64, period: Period, today: u64) -> Amount {
        let sum = |rows: &[SpendRow]| {
            rows.iter().map(|row| total_of(row, period, today)).fold(Amount::default(), plus)
        };
        self.rows.get(&tenant).map(|rows| sum(&rows)).unwrap_or_default()
    }

    /// Returns whether it was news.
    pub fn merge(&self, row: SpendRow) -> bool {
        let mut rows = self.rows.entry(row.tenant).or_default();
        let known = row_of(&mut rows, row.tenant, row.writer);
        let is_news = row.version > known.version;
        if is_news {
            *known = row;
        }
        is_news
    }

    pub fn get(&self, tenant: u64, writer: u64) -> Option<SpendRow> {
        self.rows.get(&tenant)?.iter().find(|row| row.writer == writer).copied()
    }

    pub fn all(&self) -> Vec<SpendRow> {
        self.rows.iter().flat_map(|rows| rows.clone()).collect()
    }

    /// Removes the rows that count in no period any more, and returns them.
    pub fn take_old(&self, today: u64) -> Vec<SpendRow> {
        let mut old = Vec::new();
        self.rows.retain(|_, rows| {
            old.extend(rows.extract_if(.., |row| today.saturating_sub(row.day) > MAX_AGE_DAYS));
            !rows.is_empty()
        });
        old
    }
}

pub(crate) fn amount(tokens: u64, cost: Option<f64>) -> Amount {
    Amount { tokens, nano_cost: (cost.unwrap_or(0.0) * NANOS_PER_UNIT).round() as u64 }
}

pub(super) fn plus(one: Amount, other: Amount) -> Amount {
    Amount {
        tokens: one.tokens.saturating_add(other.tokens),
        nano_cost: one.nano_cost.saturating_add(other.nano_cost),
    }
}

/// `total`, with `now` in place of its part `before`.
pub(super) fn replaced(total: Amount, before: Amount, now: Amount) -> Amount {
    let Amount { tokens, nano_cost } = plus(total, now);
    Amount {
        tokens: tokens.saturating_sub(before.tokens),
        nano_cost: nano_cost.saturating_sub(before.nano_cost),
    }
}

/// The first day after the period that `day` is in. Both count from 1970.
pub(super) fn end_of(period: Period, day: u64) -> u64 {
    let days_left = match period {
        Period::Day => 1,
        Period::Week => 7 - (day % 7 + FIRST_WEEKDAY) % 7,
        Period::Month => {
            let time = Timestamp::from_second(day.saturating_mul(DAY_SECONDS).cast_signed());
            let date = Offset::UTC.to_datetime(time.unwrap_or_default());
            (date.days_in_month() - date.day() + 1) as u64
        }
    };
    day.saturating_add(days_left)
}

fn total_of(row: &SpendRow, period: Period, today: u64) -> Amount {
    let is_current = row.day == today || end_of(period, row.day) == end_of(period, today);
    if is_current { row.totals[period as usize] } else { Amount::default() }
}

fn row_of(rows: &mut Vec<SpendRow>, tenant: u64, writer: u64) -> &mut SpendRow {
    let at = rows.iter().position(|row| row.writer == writer).unwrap_or_else(|| {
        rows.push(SpendRow { tenant, writer, ..SpendRow::default() });
        rows.len() - 1
    });
    &mut rows[at]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(date: &str) -> u64 {
        format!("{date}T00:00Z").parse::<Timestamp>().unwrap().as_second() as u64 / DAY_SECONDS
    }

    #[test]
    fn periods_end_with_the_calendars() {
        for (date, ends) in [
            ("2028-02-28", ["2028-02-29", "2028-03-06", "2028-03-01"]),
            ("2026-12-31", ["2027-01-01", "2027-01-04", "2027-01-01"]),
            ("2027-08-01", ["2027-08-02", "2027-08-02", "2027-09-01"]),
        ] {
            assert_eq!(Period::ALL.map(|period| end_of(period, day(date))), ends.map(day));
        }
    }

    #[test]
    fn each_total_is_the_sum_of_its_periods_charges_whoever_made_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let replicas = [Accounts::new(), Accounts::new()];
        let (mut today, mut charges) = (day("2027-12-01"), Vec::new());
        for _ in 0..300 {
            today += random.u64(0..10).saturating_sub(7);
            let (at, estimate, tokens) = (random.usize(0..2), random.u64(..99), random.u64(..99));
            for (before, now) in [(0, estimate), (estimate, tokens)] {
                let change = [before, now].map(|tokens| amount(tokens, None));
                replicas[at].charge(7, today, change, |row| assert!(replicas[1 - at].merge(*row)));
            }
            charges.push((today, tokens));
            for (period, replica) in Period::ALL.into_iter().zip(replicas.iter().cycle()) {
                replica.take_old(today);
                let within = charges.iter().filter(|(day, _)| end_of(period, *day) > today);
                let sum: u64 = within.map(|(_, tokens)| tokens).sum();
                assert_eq!(replica.spent(7, period, today).tokens, sum);
            }
        }
        assert_eq!(replicas[0].take_old(today + MAX_AGE_DAYS + 1).len(), 2);
    }
}
