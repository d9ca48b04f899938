//! Messages and Responses over chat completions.
//!
//! [`Rewrite::translated`] makes the chat request, and an [`Encoder`] turns the chat's reply into
//! one of the client's API. Each API has a folder, with one file for each direction.

mod chat;
mod encoder;
mod messages;
mod reading;
mod responses;
mod writing;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bytes::Bytes;
use tailwise_core::{Endpoint, Parameters};

use crate::json::Json;
use crate::{RequestView, Rewrite};
use chat::Chat;
pub use encoder::{Encoder, ReplyOptions};
pub use reading::Untranslatable;

/// A request as a chat completion.
pub struct Translation {
    pub body: Bytes,
    /// For `body`, with the salt and the changes that the client's own would have had.
    pub rewrite: Rewrite,
    /// The reply is to go on from the request's last message.
    pub has_prefill: bool,
    pub is_resumable: bool,
    /// A hash of which fields, roles, blocks and kinds of tool the request has. Engines refuse
    /// requests for those, so it tells which later ones would be refused too.
    pub shape: u64,
    pub encoder: Encoder,
}

/// Whether a chat completion can stand in for a request to this endpoint.
pub fn is_translatable(endpoint: Endpoint) -> bool {
    matches!(endpoint, Endpoint::Messages | Endpoint::Responses)
}

impl Rewrite {
    /// The chat request depends on nothing but the arguments, and a conversation that grows keeps
    /// its earlier messages as they were, so the engine's prefix cache hits. `limit_name` is what
    /// the backend calls the output limit.
    pub fn translated(
        &self,
        body: &[u8],
        parameters: &Parameters,
        limit_name: &'static str,
        reply: ReplyOptions,
    ) -> Result<Translation, Untranslatable> {
        let view = RequestView::scan(self.endpoint, body)?;
        let is_removed = |name: &str| {
            parameters.removed.iter().any(|removed| removed == name)
                || self.common.iter().any(|(changed, value)| *changed == name && value.is_none())
        };
        let fields: Vec<_> = (view.fields.each())
            .filter(|(name, value)| !value.is_null() && !is_removed(name))
            .collect();
        let mut chat = Chat::new(&view, limit_name);
        let encoder = match view.endpoint {
            Endpoint::Responses => Encoder::new(responses::read(&view, &fields, &mut chat)?, reply),
            _ => Encoder::new(messages::read(&view, &fields, &mut chat)?, reply),
        };
        let has_prefill = chat.has_prefill;
        let body = Bytes::from(chat.finish());
        let mut translated = RequestView::scan(Endpoint::Chat, &body)?;
        translated.rewrite.salt.clone_from(&self.salt);
        translated.rewrite.common.extend_from_slice(&self.common);
        Ok(Translation {
            has_prefill,
            is_resumable: translated.is_resumable(parameters),
            shape: shape_of(&fields),
            encoder,
            rewrite: translated.rewrite,
            body,
        })
    }
}

fn shape_of(fields: &[(&str, Json<'_>)]) -> u64 {
    /// From a field down to the blocks in a tool's result.
    const DEPTH: u32 = 3;
    fn add_kinds<'a>(value: Json<'a>, depth: u32, words: &mut BTreeSet<&'a str>) {
        for object in value.elements().chain([value]) {
            object.each_member(|key, value| match key {
                "type" | "role" => drop(words.insert(value.raw())),
                "content" | "output" if depth > 1 => add_kinds(value, depth - 1, words),
                _ => {}
            });
        }
    }
    let mut words = BTreeSet::new();
    for (name, value) in fields {
        words.insert(*name);
        add_kinds(*value, DEPTH, &mut words);
    }
    BuildHasherDefault::<DefaultHasher>::default().hash_one(words)
}
