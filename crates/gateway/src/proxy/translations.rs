//! Which requests a backend has lately refused on their own route, and then served as chats.
//!
//! An error may quote what a client sent, so what one tenant's request shows is kept for that
//! tenant alone. Each of the others pays one quick refusal to learn the same.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tailwise_config::Translate;
use tailwise_core::{Endpoint, Record};
use tailwise_engines::quirks;
use tokio::time::Instant;

use crate::request::Call;
use crate::snapshot::Backend;

/// After this long the route is tried again, as the engine may have been upgraded.
const LIFETIME: Duration = Duration::from_mins(10);
const MAX_LESSONS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// A client's requests have a few shapes, which change as its conversation gains kinds of block.
const MAX_SHAPES: usize = 32;

pub(super) struct Translations(Mutex<LruCache<Subject, Lesson>>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Subject {
    /// The identity of the backend.
    server: u64,
    /// Its public name.
    model: Arc<str>,
    endpoint: Endpoint,
    tenant: Option<Arc<str>>,
}

impl Subject {
    pub fn of(backend: &Backend, call: &Call, record: &Record) -> Self {
        let (model, tenant) = (call.route.name.clone(), record.tenant.clone());
        Self { server: backend.identity, model, endpoint: call.endpoint, tenant }
    }
}

#[derive(Clone)]
pub(super) struct Lesson {
    pub lacks_route: bool,
    /// Of the requests that the route refused, oldest first.
    pub shapes: Vec<u64>,
    expires: Instant,
}

impl Default for Translations {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_LESSONS).into())
    }
}

impl Translations {
    pub fn get(&self, subject: &Subject) -> Option<Lesson> {
        self.0.lock().get(subject).filter(|lesson| Instant::now() < lesson.expires).cloned()
    }

    /// Whether the backend is known to take no request of this call's API as it is.
    pub fn lacks_route(&self, backend: &Backend, call: &Call, record: &Record) -> bool {
        backend.spec.translate == Translate::Always
            || quirks(backend.engine()).is_chat_only
            || self.get(&Subject::of(backend, call, record)).is_some_and(|it| it.lacks_route)
    }

    /// `shape` is `None` if the whole route is missing. Returns whether it is the first lesson.
    pub fn learn(&self, subject: Subject, shape: Option<u64>) -> bool {
        let (mut lessons, now) = (self.0.lock(), Instant::now());
        let earlier = lessons.pop(&subject).filter(|lesson| now < lesson.expires);
        let is_first = earlier.is_none();
        let new = Lesson { lacks_route: false, shapes: Vec::new(), expires: now + LIFETIME };
        let mut lesson = earlier.unwrap_or(new);
        lesson.lacks_route |= shape.is_none();
        lesson.shapes.extend(shape.filter(|shape| !lesson.shapes.contains(shape)));
        lesson.shapes.drain(..lesson.shapes.len().saturating_sub(MAX_SHAPES));
        lessons.put(subject, lesson);
        is_first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_lesson_keeps_the_newest_shapes_and_expires_however_often_it_grows() {
        let (translations, endpoint) = (Translations::default(), Endpoint::Messages);
        let subject = Subject { server: 1, model: "m".into(), endpoint, tenant: None };
        assert!(translations.learn(subject.clone(), Some(0)));
        tokio::time::advance(LIFETIME / 2).await;
        assert!((1..=40).all(|shape| !translations.learn(subject.clone(), Some(shape))));
        assert_eq!(translations.get(&subject).unwrap().shapes, Vec::from_iter(9..=40));
        tokio::time::advance(LIFETIME / 2).await;
        assert!(translations.get(&subject).is_none());
    }
}
