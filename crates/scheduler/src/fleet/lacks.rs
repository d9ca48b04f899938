//! The capabilities that a deployment has lately been found to lack.

use std::time::Duration;

use tailwise_core::Moment;

use crate::request::{Lack, Request};

/// After this long a request tries again, as the server may have been restarted with other flags.
const LIFETIME: Duration = Duration::from_secs(60);

/// Each with when it expires. There is at most one for each endpoint, and one of each other kind.
#[derive(Debug, Default)]
pub(super) struct Lacks(Vec<(Lack, Moment)>);

impl Lacks {
    pub fn note(&mut self, now: Moment, lack: Lack) {
        let is_context = |lack| matches!(lack, Lack::Context(_));
        self.0.retain(|(other, _)| *other != lack && !(is_context(*other) && is_context(lack)));
        self.0.push((lack, now + LIFETIME));
    }

    pub fn contains(&self, now: Moment, lack: Lack) -> bool {
        self.current(now).any(|other| other == lack)
    }

    /// Whether the request needs a feature that is lacking. Context is judged separately.
    pub fn affect(&self, now: Moment, request: &Request) -> bool {
        self.current(now).any(|lack| match lack {
            Lack::Endpoint(endpoint) => endpoint == request.endpoint,
            Lack::Tools => request.prompt.has_tools(),
            Lack::Media => request.prompt.has_media(),
            Lack::Context(_) => false,
        })
    }

    /// The context length that the engine named when it last refused a prompt.
    pub fn context(&self, now: Moment) -> Option<u32> {
        self.current(now)
            .find_map(|lack| if let Lack::Context(tokens) = lack { Some(tokens) } else { None })
    }

    fn current(&self, now: Moment) -> impl Iterator<Item = Lack> {
        self.0.iter().filter(move |(_, expires)| now < *expires).map(|(lack, _)| *lack)
    }
}
