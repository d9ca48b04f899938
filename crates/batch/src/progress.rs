//! What a run tells its user: a bar on a terminal, why it waits, and a summary.

use std::fmt;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

/// Often enough to show that a run is alive, and seldom enough for a night's log.
const NOTICE_EVERY: Duration = Duration::from_mins(1);
const REDRAW_EVERY: Duration = Duration::from_millis(500);

/// The lines of the input, by what the output has for them.
pub struct Summary {
    pub lines: usize,
    pub succeeded: usize,
    pub failed: usize,
    /// Those of both kinds that earlier runs answered.
    pub earlier: usize,
    pub elapsed: Duration,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lines, succeeded, failed, earlier, elapsed } = self;
        let (answered, seconds) = (succeeded + failed, elapsed.as_secs_f64());
        let (left, now) = (lines - answered, answered - earlier);
        write!(f, "{succeeded} succeeded, {failed} failed, {left} left, of {lines}. ")?;
        write!(f, "This run answered {now} in {seconds:.1} s.")
    }
}

pub(crate) struct Progress {
    bar: ProgressBar,
    noticed_at: Option<Instant>,
}

impl Progress {
    pub fn new(lines: usize, answered: usize) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len}{msg} {elapsed}, {eta} left");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(lines as u64).with_style(style).with_position(answered as u64);
        // Earlier runs' answers say nothing of this one's speed.
        bar.reset_eta();
        bar.enable_steady_tick(REDRAW_EVERY);
        Self { bar, noticed_at: None }
    }

    pub fn show(&self, succeeded: usize, failed: usize) {
        self.bar.set_position((succeeded + failed) as u64);
        if failed > 0 {
            self.bar.set_message(format!(" ({failed} failed)"));
        }
    }

    pub fn say(&self, text: &str) {
        let _ = self.bar.suspend(|| writeln!(std::io::stderr(), "{text}"));
    }

    pub fn retrying(&mut self, cause: &str) {
        if self.noticed_at.is_none_or(|at| at.elapsed() >= NOTICE_EVERY) {
            self.noticed_at = Some(Instant::now());
            self.say(&format!("Will send again: {cause}"));
        }
    }

    /// Returns how long it has been shown.
    pub fn finish(&self) -> Duration {
        self.bar.finish_and_clear();
        self.bar.elapsed()
    }
}
