//! The few changes that a request's body gets on its way to a backend.

use std::ops::Range;

use bytes::Bytes;

use crate::json;

/// Where the body may be changed for a backend. It outlives the view, for retries.
#[derive(Clone, Debug, Default)]
pub struct Rewrite {
    pub(crate) model: Range<usize>,
    /// The body is a multipart form, where the model is plain text.
    pub(crate) is_form: bool,
    pub(crate) usage: Option<(Range<usize>, &'static str)>,
    pub(crate) max_tokens: Option<(Range<usize>, String)>,
    /// `max_tokens` with its comma, if `max_completion_tokens` is there too.
    pub(crate) second_limit: Option<Range<usize>>,
    /// The client's `cache_salt`, or where one would go.
    pub(crate) salt_at: Range<usize>,
    pub(crate) salt: Option<String>,
}

/// What one backend needs changed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect<'a> {
    /// Its own name for the model.
    pub model: Option<&'a str>,
    /// It ignores `max_completion_tokens`.
    pub needs_max_tokens: bool,
    /// It refuses a request that has the output limit under both names.
    pub takes_one_limit: bool,
    pub takes_cache_salt: bool,
}

impl Rewrite {
    /// The body for a backend, in pieces so that the prompt is not copied.
    pub fn apply(&self, body: &Bytes, dialect: Dialect<'_>) -> Vec<Bytes> {
        let copy = |text: &String| Bytes::from(text.clone());
        let spell = |name: &str| if self.is_form { name.to_owned() } else { json::quote(name) };
        let mut changes = [
            dialect.model.map(|name| (&self.model, spell(name).into())),
            self.usage.as_ref().map(|(at, text)| (at, Bytes::from_static(text.as_bytes()))),
            match dialect {
                Dialect { needs_max_tokens: true, .. } => {
                    self.max_tokens.as_ref().map(|(at, text)| (at, copy(text)))
                }
                Dialect { takes_one_limit: true, .. } => {
                    self.second_limit.as_ref().map(|at| (at, Bytes::new()))
                }
                _ => None,
            },
            self.salt
                .as_ref()
                .filter(|_| dialect.takes_cache_salt)
                .map(|it| (&self.salt_at, copy(it))),
        ];
        changes.sort_by_key(|change| change.as_ref().map(|(at, _)| (at.start, at.end)));
        let (mut pieces, mut kept_from) = (Vec::with_capacity(5), 0);
        for (at, text) in changes.into_iter().flatten() {
            pieces.extend([body.slice(kept_from..at.start), text]);
            kept_from = at.end;
        }
        pieces.push(body.slice(kept_from..));
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }
}
