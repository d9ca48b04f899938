//! What a backend has lately refused and another could serve.

use std::time::Duration;

use tailwise_core::Moment;

use crate::{Lack, Request};

/// After this long one request finds out whether the server has been restarted with other flags.
const MEMORY: Duration = Duration::from_secs(60);

/// At most one entry for each endpoint, and one for each other kind.
#[derive(Debug, Default)]
pub(crate) struct Lacks(Vec<(Lack, Moment)>);

impl Lacks {
    pub fn note(&mut self, now: Moment, lack: Lack) {
        let is_context = |it| matches!(it, Lack::Context(_));
        self.0.retain(|(other, _)| *other != lack && !(is_context(*other) && is_context(lack)));
        self.0.push((lack, now + MEMORY));
    }

    pub fn has(&self, now: Moment, lack: Lack) -> bool {
        self.current(now).any(|other| other == lack)
    }

    pub fn concern(&self, now: Moment, request: &Request) -> bool {
        self.current(now).any(|lack| match lack {
            Lack::Endpoint(endpoint) => endpoint == request.endpoint,
            Lack::Tools => request.prompt.has_tools(),
            Lack::Media => request.prompt.has_media(),
            Lack::Context(_) => false,
        })
    }

    pub fn context(&self, now: Moment) -> Option<u32> {
        self.current(now)
            .find_map(|it| if let Lack::Context(most) = it { Some(most) } else { None })
    }

    fn current(&self, now: Moment) -> impl Iterator<Item = Lack> {
        self.0.iter().filter(move |(_, until)| now < *until).map(|(lack, _)| *lack)
    }
}
