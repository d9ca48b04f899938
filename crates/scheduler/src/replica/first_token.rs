//! What the wait for a first token says of a backend's speed, and of its cache.

use tailwise_core::Moment;

use super::{Lesson, Replica};
use crate::ledger::Run;
use crate::speed::Work;

/// Until it has more samples, no timing is a surprise.
const SAMPLES_TO_EXPECT: u32 = 20;
const SAMPLES_TO_COMPARE: u32 = 2;
/// Until then, each sample moves the weights far.
const YOUNG_SAMPLES: u32 = 60;

/// How many more prefills that are far too quick pass for cache hits, on an engine that does not
/// report its hits. After that, it is the engine that has become faster.
#[derive(Debug)]
pub(crate) struct Luck(u32);

impl Luck {
    pub const USUAL: Self = Self(4);
    /// The engine still has what an earlier process sent: about this many long prompts.
    pub const AFTER_RESTART: Self = Self(64);

    fn holds(&mut self, is_too_quick: bool) -> bool {
        let holds = is_too_quick && self.0 > 0;
        self.0 = self.0.saturating_sub(1).max(if is_too_quick { 0 } else { Self::USUAL.0 });
        holds
    }
}

/// From dispatch, in which time the engine took in the prompt and then did `decode`.
#[derive(Clone, Copy)]
struct Wait<'a> {
    run: &'a Run,
    took: f64,
    decode: Work,
}

impl<'a> Wait<'a> {
    fn until(end: Moment, run: &'a Run, decode: Work) -> Self {
        Self { run, took: end.seconds_after(run.started), decode }
    }
}

impl Replica {
    /// A stream teaches at its first token, so that a cold start is short. One that may have been
    /// held back, or a cache hit that was not foreseen, waits for its end, which will tell.
    pub fn learn_first_token(&mut self, now: Moment, run: &mut Run) {
        let wait = Wait::until(now, run, Work::default());
        if self.may_hold_back > 0 || self.is_too_quick(wait) == Some(true) {
            return;
        }
        let cached = self.learn_wait(wait, None);
        run.seen.likely_cached = Some(cached);
        if let Some(chunks) = run.seen.steps_in_prefill.filter(|_| run.unhindered) {
            let steps = f64::from(chunks) * self.speed.tokens_per_chunk;
            self.speed.learn_step_tokens(run.prompt_tokens.saturating_sub(cached), steps);
        }
    }

    pub(super) fn learn_wait_at_end(&mut self, lesson: &Lesson<'_>, decode: Work) -> u32 {
        let wait = match lesson.run.seen.first_token.filter(|_| !lesson.was_held_back()) {
            Some(at) => Wait::until(at, lesson.run, Work::default()),
            None => Wait::until(lesson.now, lesson.run, decode),
        };
        self.learn_wait(wait, lesson.served.cached_tokens)
    }

    /// Returns the tokens that were cached, as reported or as the time suggests.
    fn learn_wait(&mut self, wait: Wait<'_>, reported: Option<u32>) -> u32 {
        let Wait { run, took, .. } = wait;
        let [hit, miss] = [run.overlap.tokens, 0].map(|it| self.speed.seconds(self.work(wait, it)));
        let is_telling =
            run.unhindered && miss > 2.0 * hit && self.speed.samples > SAMPLES_TO_EXPECT;
        let looks_missed = is_telling && took > (hit + miss) / 2.0 && took < 1.5 * miss;
        let cached = reported.unwrap_or(if looks_missed { 0 } else { run.overlap.tokens });
        let was_lucky =
            reported.is_none() && self.is_too_quick(wait).is_some_and(|it| self.luck.holds(it));
        if run.unhindered && !was_lucky {
            let work = self.learn_manner(wait, cached);
            self.slowdown.observe(&self.speed, work, took);
            self.speed.learn_first_token(work, took);
        }
        cached
    }

    /// Learns what is not a matter of weights, and returns the work that the wait was for.
    fn learn_manner(&mut self, wait: Wait<'_>, cached: u32) -> Work {
        let Wait { run, took, .. } = wait;
        if self.speed.samples < SAMPLES_TO_COMPARE {
            return self.work(wait, cached);
        }
        if wait.decode == Work::default() {
            let (streams, context) = run.seen.batch;
            self.speed.learn_opening(Work::decode(1.0, streams.into(), context), took);
        }
        let alone = self.work(wait, cached) - self.prefills.in_the_way(run.seen.ahead);
        let [own, ahead] = [alone, run.seen.ahead].map(|work| self.speed.seconds(work));
        // Or the weights would be bent to fit the wrong answer, and then seem to confirm it.
        let is_untested = self.prefills.is_due_a_test() && self.speed.samples < YOUNG_SAMPLES;
        let may_have_overlapped =
            (is_untested || self.prefills.is_in_doubt()) && took < own + ahead / 2.0;
        self.prefills.observe(took, own, ahead, self.speed.error);
        if may_have_overlapped { alone } else { self.work(wait, cached) }
    }

    /// Whether its prefill took under half the time that it should. `None` if that cannot be told.
    fn is_too_quick(&self, wait: Wait<'_>) -> Option<bool> {
        let Wait { run, took, .. } = wait;
        let believed = self.work(wait, run.overlap.tokens);
        let whole_hit = self.speed.seconds(self.work(wait, run.prompt_tokens));
        let prefill = self.speed.seconds(believed) - whole_hit;
        (run.unhindered && prefill >= 2.0 * whole_hit && self.speed.samples > SAMPLES_TO_EXPECT)
            .then(|| took < whole_hit + prefill / 2.0 && !self.speed.is_in_doubt_about(believed))
    }

    fn work(&self, Wait { run, decode, .. }: Wait<'_>, cached: u32) -> Work {
        let (uncached, (streams, context)) =
            (run.prompt_tokens.saturating_sub(cached), run.seen.batch);
        let steps =
            Work::decode(self.speed.steps_to_first_token(uncached), streams.into(), context);
        let ahead = self.prefills.in_the_way(run.seen.ahead);
        Work::REQUEST + ahead + Work::prefill(cached, uncached) + steps + decode
    }
}
