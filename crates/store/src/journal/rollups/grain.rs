use jiff::Timestamp;
use jiff::tz::Offset;

const HOUR_US: i64 = 3_600_000_000;
pub(super) const DAY_US: i64 = 24 * HOUR_US;

/// The time that one rollup covers, in UTC. Each is for one tenant, model and backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Grain {
    /// It also has histograms of latencies.
    Hour,
    /// It is also for one key and one end user.
    Month,
}

/// Times are microseconds since 1970. One beyond the calendar stands for itself.
impl Grain {
    pub const ALL: [Self; 2] = [Self::Hour, Self::Month];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hour => "hour",
            Self::Month => "month",
        }
    }

    pub(super) fn floor(self, time: i64) -> i64 {
        let Ok(timestamp) = Timestamp::from_microsecond(time) else { return time };
        match self {
            Self::Hour => time - time.rem_euclid(HOUR_US),
            Self::Month => {
                let days = i64::from(Offset::UTC.to_datetime(timestamp).day() - 1);
                time - time.rem_euclid(DAY_US) - days * DAY_US
            }
        }
    }

    pub(super) fn ceil(self, time: i64) -> i64 {
        let longest = if self == Self::Hour { HOUR_US } else { 31 * DAY_US };
        match self.floor(time) {
            start if start == time => time,
            start => self.floor(start + longest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn months_follow_the_calendar() {
        let at = |text: &str| format!("{text}Z").parse::<Timestamp>().unwrap().as_microsecond();
        for (time, floor, ceil) in [
            ("2028-02-29T23:59:59.999999", "2028-02-01T00", "2028-03-01T00"),
            ("2026-12-01T00:00:00.000001", "2026-12-01T00", "2027-01-01T00"),
            ("2026-02-01T00", "2026-02-01T00", "2026-02-01T00"),
        ] {
            let time = at(time);
            assert_eq!([Grain::Month.floor(time), Grain::Month.ceil(time)], [floor, ceil].map(at));
        }
        assert_eq!(Grain::ALL.map(|grain| grain.ceil(i64::MAX)), [i64::MAX; 2]);
    }
}
