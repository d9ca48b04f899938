//! Writing JSON from parts that are JSON already, and named events.

use std::fmt::Display;

use bytes::Bytes;

use crate::json::{self, Json};

/// The members whose value is `None` are left out. Keys need no escapes.
pub(super) fn object<'a>(members: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> String {
    let mut json = String::from("{");
    for (key, value) in members.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        let comma = if json.len() > 1 { "," } else { "" };
        json.extend([comma, "\"", key, "\":", value]);
    }
    json + "}"
}

pub(super) fn array(elements: &[String]) -> String {
    format!("[{}]", elements.join(","))
}

/// The members of two objects, of which the first has some.
pub(super) fn merged(first: &str, second: &str) -> String {
    match second.strip_prefix('{').filter(|members| *members != "}") {
        Some(members) => [first.strip_suffix('}').unwrap_or(first), ",", members].concat(),
        None => first.to_owned(),
    }
}

/// As the inside of a string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = json::quote(text);
    quoted.get(1..quoted.len() - 1).unwrap_or_default().to_owned()
}

/// An event's data cannot have a line break, and in JSON one is only ever spacing.
pub(super) fn on_one_line(json: Json<'_>) -> String {
    json.raw().replace(['\r', '\n'], " ")
}

/// The events that are due to the client.
#[derive(Debug, Default)]
pub(super) struct Events {
    text: String,
    pub next_sequence_number: u64,
}

impl Events {
    /// `members` is an object. Anthropic's SDKs skip an event that has no name.
    pub fn push(&mut self, kind: &str, members: impl Display) {
        let data = merged(&format!("{{\"type\":\"{kind}\"}}"), &members.to_string());
        self.text.extend(["event: ", kind, "\ndata: ", &data, "\n\n"]);
    }

    pub fn push_numbered(&mut self, kind: &str, members: impl Display) {
        let number = format!("{{\"sequence_number\":{}}}", self.next_sequence_number);
        self.next_sequence_number = self.next_sequence_number.saturating_add(1);
        self.push(kind, merged(&number, &members.to_string()));
    }

    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.text).into()
    }
}
