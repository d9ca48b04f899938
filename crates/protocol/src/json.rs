//! Lazy access to JSON, so that only what routing needs is decoded and nothing is collected.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{Deserializer as _, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// The text of one valid JSON value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    pub fn raw(self) -> &'a str {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    /// Null, false, or a string, array or object with nothing in it.
    pub fn is_blank(self) -> bool {
        let is_hollow = || self.0[1..self.0.len() - 1].trim_ascii_start().is_empty();
        matches!(self.0, "null" | "false" | "\"\"")
            || ((self.is_array() || self.is_object()) && is_hollow())
    }

    /// A number that is not negative, however it is written.
    pub fn count(self) -> Option<u32> {
        self.0.parse().ok().filter(|number: &f64| *number >= 0.0).map(|number| number as u32)
    }

    /// A string's text. Half a surrogate pair, which JSON allows, becomes U+FFFD.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if memchr::memchr(b'\\', inner.as_bytes()).is_none() {
            return Some(Cow::Borrowed(inner));
        }
        serde_json::Deserializer::from_str(self.0).deserialize_bytes(Unescaped).ok().map(Cow::Owned)
    }

    /// Does nothing unless this is an object.
    pub fn each_member(self, each: impl FnMut(&str, Json<'a>)) {
        if self.is_object() {
            let _ = members(self.0, each);
        }
    }

    pub fn get(self, wanted: &str) -> Option<Json<'a>> {
        let mut found = None;
        self.each_member(|key, value| {
            if key == wanted {
                found = Some(value);
            }
        });
        found
    }

    /// Does nothing unless this is an array.
    pub fn each_element(self, each: impl FnMut(Json<'a>)) {
        if self.is_array() {
            let _ = serde_json::Deserializer::from_str(self.0).deserialize_seq(Elements(each));
        }
    }

    /// Where this value lies in `document`, which it was read from.
    pub fn span_in(self, document: &[u8]) -> Range<usize> {
        let start = self.0.as_ptr().addr() - document.as_ptr().addr();
        start..start + self.0.len()
    }

    /// One spelling for the value whatever its spacing and escapes, with keys in their order and
    /// the separators that chat templates print.
    pub fn canonical(self) -> String {
        let mut out = String::with_capacity(self.0.len());
        let mut rest = self.0;
        while let Some(next) = rest.chars().next() {
            let mut taken = next.len_utf8();
            match next {
                '"' => {
                    taken = string_length(rest);
                    out.extend(["\"", &Json(&rest[..taken]).text().unwrap_or_default(), "\""]);
                }
                ',' | ':' => out.extend([next, ' ']),
                _ if next.is_ascii_whitespace() => {}
                _ => out.push(next),
            }
            rest = &rest[taken..];
        }
        out
    }
}

/// The length of the string that `text` starts with, quotes included.
fn string_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut at = 1;
    while let Some(step) = bytes.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        at += step;
        if bytes[at] == b'"' {
            return at + 1;
        }
        at += 2;
    }
    bytes.len()
}

/// Checks that `document` is one JSON object, and visits its members.
pub(crate) fn members<'a>(
    document: &'a str,
    each: impl FnMut(&str, Json<'a>),
) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(document);
    parser.deserialize_map(Members(each))?;
    parser.end()
}

pub(crate) fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

struct Members<F>(F);

impl<'a, F: FnMut(&str, Json<'a>)> Visitor<'a> for Members<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> Result<(), A::Error> {
        while let Some((key, value)) = object.next_entry::<&RawValue, &RawValue>()? {
            (self.0)(&Json(key.get()).text().unwrap_or_default(), Json(value.get()));
        }
        Ok(())
    }
}

struct Elements<F>(F);

impl<'a, F: FnMut(Json<'a>)> Visitor<'a> for Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON array")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut array: A) -> Result<(), A::Error> {
        while let Some(element) = array.next_element::<&RawValue>()? {
            (self.0)(Json(element.get()));
        }
        Ok(())
    }
}

struct Unescaped;

impl Visitor<'_> for Unescaped {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON string")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<String, E> {
        // The strict check is several times faster than the lossy one.
        Ok(str::from_utf8(bytes)
            .map_or_else(|_| String::from_utf8_lossy(bytes).into(), str::to_owned))
    }
}
