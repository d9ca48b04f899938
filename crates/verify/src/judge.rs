//! Compares one server's answers with the reference's. Each file here looks for one kind of
//! difference.

mod context;
mod expected;
mod model;
mod sampling;
mod schema;
mod stated;
mod stop;
mod template;
mod text;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::Settings;
use crate::answers::Answers;
use crate::cause::Cause;
use crate::gap::{Gaps, Pair};
use crate::pool::Pool;

#[derive(Debug, Default, Serialize)]
pub(crate) struct Comparison {
    pub gap: Gaps,
    /// Of the built-in prompts, those that both servers count alike.
    pub same_prompt_count: Option<Share>,
    pub same_text: Option<Share>,
    pub differences: Vec<Difference>,
    /// What was not compared, and what differs and does no harm.
    pub notes: Vec<String>,
    /// Why it cannot be called the same, even with no difference.
    #[serde(skip)]
    pub doubt: Option<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Difference {
    pub cause: Cause,
    pub evidence: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Share {
    pub count: usize,
    pub of: usize,
}

/// What is measured of one server alone.
#[derive(Debug, Serialize)]
pub(crate) struct Scores {
    /// Those that fit their schema.
    pub tool_calls: Share,
    pub structured_output: Share,
    /// Of the user's prompts with an expected answer.
    pub right_answers: Option<Share>,
}

struct Judge<'a> {
    reference: &'a Answers,
    other: &'a Answers,
    settings: &'a Settings,
    defaults: &'a Map<String, Value>,
    found: Comparison,
}

impl Comparison {
    pub fn of(reference: &Answers, other: &Answers, pool: &Pool, settings: &Settings) -> Self {
        let found = Self { gap: Gaps::between(reference, other), ..Self::default() };
        let mut judge = Judge { reference, other, settings, defaults: &pool.defaults, found };
        judge.template();
        judge.context(pool.name.is_some());
        judge.model();
        judge.text();
        // These two ask what the others found.
        judge.sampling();
        judge.stop();
        judge.parsers();
        judge.expected();
        judge.found.differences.sort_by_key(|difference| difference.cause);
        judge.found
    }
}

impl Scores {
    pub fn of(answers: &Answers, settings: &Settings) -> Self {
        let right = Share::of(expected::marks(answers, settings));
        Self {
            tool_calls: schema::fitting(&schema::tool_calls(answers)),
            structured_output: schema::fitting(&schema::structured(answers)),
            right_answers: Some(right).filter(|right| right.of > 0),
        }
    }
}

impl Share {
    fn of(marks: impl IntoIterator<Item = bool>) -> Self {
        let add = |Self { count, of }, mark| Self { count: count + usize::from(mark), of: of + 1 };
        marks.into_iter().fold(Self { count: 0, of: 0 }, add)
    }

    fn ratio(self) -> f64 {
        self.count as f64 / self.of.max(1) as f64
    }
}

impl std::fmt::Display for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.count, self.of)
    }
}

impl<'a> Judge<'a> {
    /// `odd` is the server to change, which may be the reference. A cause is listed once.
    fn differ(&mut self, cause: Cause, odd: &Answers, evidence: String) {
        match self.found.differences.iter_mut().find(|known| known.cause == cause) {
            Some(known) => known.evidence += &format!(" {evidence}"),
            None => {
                let fix = format!("On {}, {}.", odd.name, cause.fix(odd.engine));
                self.found.differences.push(Difference { cause, evidence, fix });
            }
        }
    }

    fn note(&mut self, note: impl Into<String>) {
        self.found.notes.push(note.into());
    }

    fn has(&self, cause: Cause) -> bool {
        self.found.differences.iter().any(|difference| difference.cause == cause)
    }

    /// Each server with the other, for a fault that either may have.
    fn both_ways(&self) -> [(&'a Answers, &'a Answers); 2] {
        [(self.other, self.reference), (self.reference, self.other)]
    }

    fn short_pairs(&self) -> impl Iterator<Item = Pair<'a>> + use<'a> {
        self.reference.short.iter().zip(&self.other.short)
    }

    fn has_same_prompts(&self) -> bool {
        self.short_pairs().any(|(a, b)| a.has_prompt_of(b))
    }

    /// If not, replies differ in every way, and say nothing of sampling or stopping.
    fn has_same_model(&self) -> bool {
        let causes = [Cause::Weights, Cause::KvCache, Cause::Position, Cause::Unknown];
        self.has_same_prompts() && !causes.into_iter().any(|cause| self.has(cause))
    }
}
