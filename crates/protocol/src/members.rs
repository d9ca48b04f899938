//! Sets and removes the top-level members of a JSON body, and keeps every other byte.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;

use crate::json::{self, Json};

/// Where one member lies in its body.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    /// In lower case, since Go's parser takes a key in any case.
    pub name: Cow<'static, str>,
    /// The client wrote the key exactly as `name`, so every parser reads it as that.
    pub is_exact: bool,
    pub start: usize,
    pub value: Range<usize>,
}

/// The changes to one body. It must have a `model`, which cannot be removed.
pub(crate) struct Edits<'a> {
    body: &'a Bytes,
    members: &'a [Member],
    /// New values, as JSON. `None` removes the member.
    changes: Vec<(&'a str, Option<String>)>,
}

impl<'a> Edits<'a> {
    pub fn of(body: &'a Bytes, members: &'a [Member]) -> Self {
        Self { body, members, changes: Vec::new() }
    }

    /// The values that the client sent under a name, of which an engine may read any.
    pub fn sent(&self, name: &str) -> impl Iterator<Item = Json<'a>> {
        let (body, named) =
            (self.body, self.members.iter().filter(move |member| member.name == name));
        named.filter_map(move |member| {
            Json::parse(str::from_utf8(&body[member.value.clone()]).ok()?).ok()
        })
    }

    /// As changed so far. A null is as good as no member.
    pub fn has(&self, name: &str) -> bool {
        match self.changes.iter().find(|(changed, _)| *changed == name) {
            Some((_, value)) => value.is_some(),
            None => self.members.iter().any(|member| {
                member.name == name
                    && member.is_exact
                    && self.body[member.value.clone()] != *b"null"
            }),
        }
    }

    pub fn set(&mut self, name: &'a str, json: impl ToString) {
        self.change(name, Some(json.to_string()));
    }

    pub fn remove(&mut self, name: &'a str) {
        self.change(name, None);
    }

    fn change(&mut self, name: &'a str, value: Option<String>) {
        self.changes.retain(|(changed, _)| *changed != name);
        self.changes.push((name, value));
    }

    /// In pieces, so that the prompt is not copied.
    pub fn finish(self) -> Vec<Bytes> {
        let Self { body, members, changes } = self;
        let model = members.iter().position(|member| member.name == "model").unwrap_or(0);
        let mut splices: Vec<(Range<usize>, Bytes)> = Vec::new();
        for (name, value) in changes {
            for (at, member) in members.iter().enumerate().filter(|(_, member)| member.name == name)
            {
                // A removed member takes the comma on the side towards `model`, which always stays.
                splices.push(match value.as_ref().filter(|_| member.is_exact) {
                    Some(json) => (member.value.clone(), json.clone().into()),
                    None if at < model => (member.start..members[at + 1].start, Bytes::new()),
                    None if at > model => {
                        (members[at - 1].value.end..member.value.end, Bytes::new())
                    }
                    None => continue,
                });
            }
            if let Some((json, model)) = value.zip(members.get(model))
                && !members.iter().any(|member| member.name == name && member.is_exact)
            {
                let end = model.value.end;
                splices.push((end..end, format!(",{}:{json}", json::quote(name)).into()));
            }
        }
        splices.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut pieces, mut kept_from) = (Vec::with_capacity(2 * splices.len() + 1), 0);
        for (range, text) in splices {
            pieces.extend([body.slice(kept_from..range.start), text]);
            kept_from = range.end;
        }
        pieces.push(body.slice(kept_from..));
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }
}
