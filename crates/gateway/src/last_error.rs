//! Which of a request's failed attempts its client hears of, if none succeeds.

use http::HeaderValue;
use tailwise_scheduler::{Failure, Lack, Refusal};

use crate::respond::Answer;
use crate::setback::Setback;

#[derive(Default)]
pub(crate) struct LastError {
    /// With the name of the backend that it is from.
    answer: Option<(Answer, HeaderValue)>,
    /// Some attempt failed for another reason than too short a context.
    has_other_cause: bool,
}

impl LastError {
    pub fn note(&mut self, setback: Setback, backend: &HeaderValue, fell_back: bool) {
        self.has_other_cause |= !matches!(setback.failure, Failure::Lacks(Lack::Context(_)));
        // "Not served here" would blame the client for another backend's failure.
        let is_first = self.answer.is_none() || !self.has_other_cause;
        if !setback.is_mismatch() || (is_first && !fell_back) {
            self.answer = Some((setback.answer, backend.clone()));
        }
    }

    /// `None` if the scheduler's own refusal says more.
    pub fn instead_of(self, refusal: Refusal) -> Option<(Answer, HeaderValue)> {
        match refusal {
            // A backend with a longer context is down, so the client need not shorten anything.
            Refusal::NoBackend if !self.has_other_cause => None,
            Refusal::NoBackend | Refusal::NoRetry | Refusal::Context { .. } => self.answer,
            _ => None,
        }
    }
}
