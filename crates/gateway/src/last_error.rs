//! Which of a request's failed attempts its client hears of, if none succeeds.

use http::HeaderValue;
use tailwise_scheduler::{Failure, Lack, Refusal};

use crate::respond::Answer;
use crate::setback::Setback;

#[derive(Default)]
pub(crate) struct LastError {
    /// With the name of the backend that it is from.
    answer: Option<(Answer, HeaderValue)>,
    is_overflow: bool,
    /// Some attempt failed for another reason than too short a context.
    has_other_cause: bool,
    /// Some backend that could have served it did not.
    has_failed: bool,
}

impl LastError {
    pub fn note(&mut self, setback: Setback, backend: &HeaderValue, fell_back: bool) {
        let is_overflow = matches!(setback.failure, Failure::Lacks(Lack::Context(_)));
        self.has_other_cause |= !is_overflow;
        self.has_failed |= !setback.is_mismatch();
        // "Not served here" would blame the client for another backend's failure.
        let is_better = self.answer.is_none() || (is_overflow && !self.has_failed);
        if !setback.is_mismatch() || (is_better && !fell_back) {
            self.is_overflow = is_overflow;
            self.answer = Some((setback.answer, backend.clone()));
        }
    }

    /// `None` if the scheduler's own refusal says more.
    pub fn instead_of(self, refusal: Refusal) -> Option<(Answer, HeaderValue)> {
        match refusal {
            // A backend with a longer context is down, so the client need not shorten anything.
            Refusal::NoBackend if !self.has_other_cause => None,
            Refusal::Context { .. } if self.is_overflow || self.has_failed => self.answer,
            Refusal::NoBackend | Refusal::NoRetry | Refusal::Endpoint | Refusal::PromptForm => {
                self.answer
            }
            _ => None,
        }
    }
}
