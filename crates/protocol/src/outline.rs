//! Checks a request's JSON and finds its top-level members, in one pass.
//!
//! Each turn of a conversation sends all the earlier ones again. So its long lists are cut into runs
//! of whole elements, always at the same places, and a run that is known is stepped over.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::json::Json;

/// A run ends with the first object that makes it this long. What follows the last run is read again
/// with each turn, and each run takes a lookup and about a kilobyte to remember.
pub const MIN_RUN_BYTES: usize = 8 << 10;

/// Consecutive elements of a list, which are valid JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub bytes: usize,
    pub elements: usize,
    /// Of its deepest element.
    pub depth: usize,
    /// Stands for its bytes.
    pub digest: u128,
}

/// The runs of earlier requests.
pub trait KnownRuns {
    /// The run that `text` begins with.
    fn find(&self, text: &str) -> Option<Run>;
    /// Takes a run that has no digest yet, and its text. Returns the digest.
    fn add(&self, run: Run, text: &str) -> u128;
}

#[derive(Debug, Default)]
pub(crate) struct Outline<'a> {
    /// Keys as they are written, with their values.
    pub members: Vec<(Json<'a>, Json<'a>)>,
    pub depth: usize,
    pub messages: List<'a>,
}

#[derive(Debug, Default)]
pub(crate) struct List<'a> {
    pub elements: usize,
    depth: usize,
    /// The digest and the text of each.
    pub runs: Vec<(u128, &'a str)>,
    /// The elements after the last run.
    pub rest: &'a str,
}

/// What is left to read. Its methods return `None` where that is not JSON.
struct Cursor<'a>(&'a str);

impl<'a> Outline<'a> {
    /// `None` unless `text` is one JSON object. `messages` is the key of its conversation, if it has
    /// one. Members beyond `max_members` are checked and left out.
    pub fn of(
        text: &'a str,
        messages: Option<&str>,
        max_members: usize,
        known: Option<&dyn KnownRuns>,
    ) -> Option<Self> {
        let (mut cursor, mut outline) = (Cursor(text), Self { depth: 1, ..Self::default() });
        cursor.skip('{').then_some(())?;
        let mut is_open = !cursor.skip('}');
        while is_open {
            let key = cursor.value()?;
            let name = key.text()?;
            cursor.skip(':').then_some(())?;
            let (start, is_messages) = (cursor.0, Some(&*name) == messages);
            let depth = if (is_messages || name == "tools") && cursor.skip('[') {
                let list = cursor.list(known)?;
                let depth = list.depth + 1;
                if is_messages {
                    outline.messages = list;
                }
                depth
            } else {
                cursor.value()?.depth()
            };
            outline.depth = outline.depth.max(depth + 1);
            if outline.members.len() < max_members {
                outline.members.push((key, Json::checked(cursor.since(start))));
            }
            is_open = cursor.has_more_before('}')?;
        }
        cursor.skip_spaces();
        cursor.0.is_empty().then_some(outline)
    }
}

impl<'a> Cursor<'a> {
    fn skip_spaces(&mut self) {
        self.0 = self.0.trim_start_matches([' ', '\t', '\n', '\r']);
    }

    /// Returns whether it came next.
    fn skip(&mut self, mark: char) -> bool {
        self.skip_spaces();
        self.0.strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    /// Takes the comma or the closing bracket that must follow a value.
    fn has_more_before(&mut self, closing: char) -> Option<bool> {
        if self.skip(',') { Some(true) } else { self.skip(closing).then_some(false) }
    }

    /// What has been read since `earlier` was left, without the spaces around it.
    fn since(&self, earlier: &'a str) -> &'a str {
        earlier[..earlier.len() - self.0.len()].trim_ascii()
    }

    fn value(&mut self) -> Option<Json<'a>> {
        self.skip_spaces();
        let value = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(self.0));
        let value = value.ok()?.get();
        self.0 = self.0.get(value.len()..)?;
        Some(Json::checked(value))
    }

    /// The rest of a list whose bracket has been opened.
    fn list(&mut self, known: Option<&dyn KnownRuns>) -> Option<List<'a>> {
        let mut list = List::default();
        let mut is_open = !self.skip(']');
        while is_open {
            self.skip_spaces();
            let start = self.0;
            let mut run = Run::default();
            if let Some(found) = known.and_then(|known| known.find(start)) {
                (run, self.0) = (found, start.get(found.bytes..)?);
                list.runs.push((run.digest, self.since(start)));
                is_open = self.has_more_before(']')?;
            } else {
                loop {
                    let element = self.value()?;
                    let text = self.since(start);
                    (run.bytes, run.elements) = (text.len(), run.elements + 1);
                    run.depth = run.depth.max(element.depth());
                    is_open = self.has_more_before(']')?;
                    // In another request, more digits could follow a number.
                    let is_whole = run.bytes >= MIN_RUN_BYTES && element.is_object();
                    if let Some(known) = known.filter(|_| is_whole) {
                        list.runs.push((known.add(run, text), text));
                        break;
                    } else if !is_open {
                        list.rest = text;
                        break;
                    }
                }
            }
            (list.elements, list.depth) = (list.elements + run.elements, list.depth.max(run.depth));
        }
        Some(list)
    }
}
