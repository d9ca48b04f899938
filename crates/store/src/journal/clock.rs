//! The time by which records age. It follows the machine's clock, but not in a jump ahead: a
//! clock that is wrong by a year would otherwise empty the journal at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use rusqlite::{Connection, OptionalExtension, Result};

use super::row::{micros, unix_micros};

/// A jump ahead is accepted if it is at most `max_age` divided by this, as the gateway may just
/// have been stopped that long. One within the floor, two retention sweeps, always is.
const TRUSTED_SHARE: u32 = 10;
const TRUSTED_STEP_FLOOR: Duration = Duration::from_mins(2);

/// All times are in microseconds.
pub struct Clock {
    trusted: i64,
    /// How far the wall clock had jumped ahead at `jump_seen_at`. Zero if no jump is being ignored.
    jump: i64,
    jump_seen_at: i64,
    advanced_at: Instant,
}

impl Clock {
    pub fn load(connection: &Connection) -> Result<Self> {
        let stored = connection.query_row("SELECT * FROM clock", [], |row| row.try_into());
        let (trusted, jump, jump_seen_at) =
            stored.optional()?.unwrap_or((unix_micros(SystemTime::now()), 0, 0));
        Ok(Self { trusted, jump, jump_seen_at, advanced_at: Instant::now() })
    }

    /// Returns the present, and stores it for the next start.
    pub fn advance(
        &mut self,
        connection: &Connection,
        max_age: Duration,
        has_warned: &AtomicBool,
    ) -> Result<i64> {
        let passed = std::mem::replace(&mut self.advanced_at, Instant::now()).elapsed();
        let wall = unix_micros(SystemTime::now());
        let now = self.follow(wall, passed, max_age);
        let is_in_doubt = self.jump > 0;
        if !has_warned.swap(is_in_doubt, Ordering::Relaxed) && is_in_doubt {
            tracing::warn!(
                seconds = (wall - now) / 1_000_000,
                "the clock is far ahead of the journal's last use; in case it is wrong, that time \
                 does not count towards journal.max_age"
            );
        }
        connection.execute("DELETE FROM clock", [])?;
        let row = (self.trusted, self.jump, self.jump_seen_at);
        connection.execute("INSERT INTO clock VALUES (?1, ?2, ?3)", row)?;
        Ok(now)
    }

    fn follow(&mut self, wall: i64, passed: Duration, max_age: Duration) -> i64 {
        // Capped, as some machines' monotonic clocks also jump after the whole machine is paused.
        self.trusted = self.trusted.saturating_add(micros(passed.min(TRUSTED_STEP_FLOOR)));
        // By now every record from before the jump is too old, whichever clock is right.
        if self.jump > 0 && self.trusted.saturating_sub(self.jump_seen_at) >= micros(max_age) {
            self.trusted = self.trusted.saturating_add(std::mem::take(&mut self.jump)).min(wall);
        }
        let ahead = wall.saturating_sub(self.trusted);
        if ahead <= micros((max_age / TRUSTED_SHARE).max(TRUSTED_STEP_FLOOR)) {
            // A step back is not followed, or its later correction would look like a jump ahead.
            (self.trusted, self.jump) = (self.trusted.max(wall), 0);
        } else if self.jump == 0 {
            (self.jump, self.jump_seen_at) = (ahead, self.trusted);
        }
        self.trusted.min(wall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: i64 = 60_000_000;
    const DAY: i64 = 24 * 60 * MINUTE;

    /// The day that retention goes by after each stretch of running. A stretch is its length and
    /// how wrong the clock is, in days, and `max_age` is 30 days.
    fn days_after<const N: usize>(stretches: [(i64, i64); N]) -> [i64; N] {
        let advanced_at = Instant::now();
        let mut clock = Clock { trusted: 0, jump: 0, jump_seen_at: 0, advanced_at };
        let (mut truth, mut now) = (0, 0);
        stretches.map(|(days, wrong_by)| {
            for _ in 0..days * DAY / MINUTE {
                truth += MINUTE;
                let (passed, max_age) = (Duration::from_mins(1), Duration::from_hours(30 * 24));
                now = clock.follow(truth + wrong_by * DAY, passed, max_age);
            }
            now / DAY
        })
    }

    #[test]
    fn a_small_step_is_followed_and_a_jump_only_after_max_age() {
        assert_eq!(days_after([(1, 2), (1, 365), (28, 365), (2, 365)]), [3, 4, 32, 397]);
    }

    #[test]
    fn a_clock_that_is_corrected_either_way_is_followed_at_once() {
        assert_eq!(days_after([(1, 365), (1, 0), (1, -365), (1, 0)]), [1, 2, -362, 4]);
    }

    #[test]
    fn a_second_jump_waits_its_own_turn() {
        assert_eq!(days_after([(29, 10), (2, 365), (30, 365)]), [29, 41, 426]);
    }
}
