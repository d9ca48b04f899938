//! The few changes that a request's body gets on its way to a backend.

use bytes::Bytes;
use tailwise_core::{Endpoint, Parameters};

use crate::json::{self, Json};
use crate::members::{Edits, Member};

/// What is needed to change the body for any backend. It outlives the view, for retries.
#[derive(Clone, Debug)]
pub struct Rewrite {
    pub(crate) endpoint: Endpoint,
    pub(crate) members: Vec<Member>,
    /// The body is a multipart form, whose only known member is the model, as plain text.
    pub(crate) is_form: bool,
    pub(crate) max_output: Option<u32>,
    /// Changes for every backend: new values as JSON, or `None` to remove a member.
    pub(crate) common: Vec<(&'static str, Option<String>)>,
    pub(crate) salt: Option<String>,
}

/// What one backend needs changed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect<'a> {
    /// Its own name for the model.
    pub model: Option<&'a str>,
    pub parameters: Option<&'a Parameters>,
    /// It would refuse a higher output limit.
    pub most_output: Option<u32>,
    /// It ignores `max_completion_tokens`.
    pub needs_max_tokens: bool,
    /// It refuses a request that has the output limit under both names.
    pub takes_one_limit: bool,
    pub takes_cache_salt: bool,
}

impl Rewrite {
    pub(crate) fn of(endpoint: Endpoint, members: Vec<Member>) -> Self {
        Self { endpoint, members, is_form: false, max_output: None, common: Vec::new(), salt: None }
    }

    /// Gives a top-level member this text for every backend.
    pub fn set_text(&mut self, name: &'static str, text: &str) {
        self.common.push((name, Some(json::quote(text))));
    }

    /// The body for a backend, in pieces so that the prompt is not copied.
    pub fn apply(&self, body: &Bytes, dialect: Dialect<'_>) -> Vec<Bytes> {
        let mut edits = Edits::of(body, &self.members);
        if let Some(name) = dialect.model {
            edits.set("model", if self.is_form { name.to_owned() } else { json::quote(name) });
        }
        if self.is_form {
            return edits.finish();
        }
        for (name, value) in &self.common {
            match value {
                Some(json) => edits.set(name, json),
                None => edits.remove(name),
            }
        }
        let parameters = dialect.parameters.unwrap_or(Parameters::NONE);
        for name in parameters.removed.iter().filter(|name| is_plain(name)) {
            edits.remove(name);
        }
        if self.endpoint != Endpoint::CountTokens {
            cap_and_fill(&mut edits, parameters);
        }
        if self.endpoint.generates() {
            self.limit_output(&mut edits, parameters, dialect);
        }
        if let Some(salt) = self.salt.as_ref().filter(|_| dialect.takes_cache_salt) {
            edits.set("cache_salt", json::quote(salt));
        }
        edits.finish()
    }

    fn limit_output(&self, edits: &mut Edits<'_>, parameters: &Parameters, dialect: Dialect<'_>) {
        let asked = parameters.output_limit(self.max_output);
        let limit = asked.map(|asked| asked.min(dialect.most_output.unwrap_or(asked)));
        let is_capped = parameters.cap_of(&Parameters::OUTPUT_LIMITS).is_some();
        if limit != self.max_output || is_capped {
            let newer = ["max_completion_tokens"];
            let prefers_newer = edits.has(newer[0])
                || (!edits.has("max_tokens")
                    && (parameters.cap_of(&newer).is_some()
                        || parameters.default_of(&newer).is_some()));
            let usual = match self.endpoint {
                Endpoint::Responses => "max_output_tokens",
                Endpoint::Chat if prefers_newer => newer[0],
                _ => "max_tokens",
            };
            for name in Parameters::OUTPUT_LIMITS {
                match limit {
                    Some(limit) if name == usual || edits.has(name) => edits.set(name, limit),
                    Some(_) => {}
                    None => edits.remove(name),
                }
            }
        }
        let has_both_names = matches!(self.endpoint, Endpoint::Chat | Endpoint::Completions);
        match limit.filter(|_| has_both_names && edits.has("max_completion_tokens")) {
            Some(limit) if dialect.needs_max_tokens => edits.set("max_tokens", limit),
            Some(_) if dialect.takes_one_limit => edits.remove("max_tokens"),
            _ => {}
        }
    }
}

/// Whether `name` is any parameter but the output limit, which has several names.
fn is_plain(name: &str) -> bool {
    !Parameters::OUTPUT_LIMITS.contains(&name)
}

fn cap_and_fill<'a>(edits: &mut Edits<'a>, parameters: &'a Parameters) {
    for (name, most) in &parameters.caps {
        let is_over = |value: Json<'_>| value.number().is_some_and(|number| number > *most);
        if is_plain(name) && !parameters.removed.contains(name) && edits.sent(name).any(is_over) {
            edits.set(name, most);
        }
    }
    for (name, json) in &parameters.defaults {
        if is_plain(name) && !edits.has(name) {
            edits.set(name, json);
        }
    }
}
