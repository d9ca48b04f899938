//! Lazy access to JSON, so that only what routing needs is decoded and nothing is collected.
//!
//! serde_json checks a document once. After that its parts are found by their brackets alone.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{Deserializer as _, Error, Visitor};
use serde_json::value::RawValue;

/// The text of one valid JSON value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    pub const NULL: Self = Self("null");

    pub fn parse(document: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str::<&RawValue>(document).map(|value| Self(value.get()))
    }

    /// For text that is known to be one valid value, with no spaces around it.
    pub fn checked(text: &'a str) -> Self {
        Self(text)
    }

    /// `None` unless the bytes are one JSON object.
    pub fn object(bytes: &'a [u8]) -> Option<Self> {
        Self::parse(str::from_utf8(bytes).ok()?).ok().filter(|json| json.is_object())
    }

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

    /// It is the string `text`, which needs no escapes.
    pub fn is(self, text: &str) -> bool {
        self.text().is_some_and(|own| own == text)
    }

    /// Null, false, or a string, array or object with nothing in it.
    pub fn is_blank(self) -> bool {
        let is_hollow = || self.0[1..self.0.len() - 1].trim_ascii_start().is_empty();
        matches!(self.0, "null" | "false" | "\"\"")
            || ((self.is_array() || self.is_object()) && is_hollow())
    }

    /// However it is written. Python's engines take one in quotes too.
    pub fn number(self) -> Option<f64> {
        self.text().unwrap_or(self.0.into()).trim().parse().ok()
    }

    /// A number that is not negative.
    pub fn count(self) -> Option<u32> {
        self.number().filter(|number| *number >= 0.0).map(|number| number as u32)
    }

    /// A string as it is written, without its quotes.
    pub fn inside_string(self) -> Option<&'a str> {
        self.0.strip_prefix('"')?.strip_suffix('"')
    }

    /// A string's text. Half a surrogate pair, which JSON allows, becomes U+FFFD.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let inner = self.inside_string()?;
        if memchr::memchr(b'\\', inner.as_bytes()).is_none() {
            return Some(Cow::Borrowed(inner));
        }
        unescape_short(inner)
            .or_else(|| {
                serde_json::Deserializer::from_str(self.0).deserialize_bytes(Unescaped).ok()
            })
            .map(Cow::Owned)
    }

    /// Keys as they are written, with their values. Empty unless this is an object.
    pub fn members(self) -> impl Iterator<Item = (Self, Self)> {
        let mut parts = self.parts('{');
        std::iter::from_fn(move || parts.next().zip(parts.next()))
    }

    pub fn each_member(self, mut each: impl FnMut(&str, Self)) {
        self.members().for_each(|(key, value)| each(&key.text().unwrap_or_default(), value));
    }

    /// The last of that name, as parsers take it, unless it is null.
    pub fn get(self, wanted: &str) -> Option<Self> {
        let (_, value) = self.members().filter(|(key, _)| key.is(wanted)).last()?;
        (!value.is_null()).then_some(value)
    }

    /// Empty unless this is an array.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        self.parts('[')
    }

    /// How many brackets are open at once, at most.
    pub fn depth(self) -> usize {
        if self.is_object() || self.is_array() { extent(self.0.as_bytes()).1 } else { 0 }
    }

    /// What stands between the brackets, less the commas and colons.
    fn parts(self, opening: char) -> impl Iterator<Item = Self> {
        Self::each_in(self.0.strip_prefix(opening).unwrap_or_default())
    }

    /// The values in a part of a valid array or object.
    pub fn each_in(mut rest: &'a str) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let is_part = |byte: u8| byte > b' ' && !matches!(byte, b',' | b':' | b']' | b'}');
            rest = rest.get(rest.bytes().position(is_part)?..)?;
            let part;
            (part, rest) = rest.split_at_checked(extent(rest.as_bytes()).0)?;
            Some(Self(part))
        })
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
                    taken = string_length(rest.as_bytes());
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

/// The length and the depth of the value that `bytes` start with.
fn extent(bytes: &[u8]) -> (usize, usize) {
    let (mut at, mut depth, mut deepest) = (0, 0, 0);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => at += string_length(&bytes[at..]) - 1,
            b'[' | b'{' => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            b']' | b'}' if depth > 0 => depth -= 1,
            _ if depth > 0 => {}
            _ => {
                let ends = |byte: &u8| *byte <= b' ' || matches!(byte, b',' | b']' | b'}');
                return (bytes.iter().position(ends).unwrap_or(bytes.len()), 0);
            }
        }
        at += 1;
        if depth == 0 {
            break;
        }
    }
    (at, deepest)
}

/// The length of the string that `bytes` start with, quotes included.
fn string_length(bytes: &[u8]) -> usize {
    let is_escaped =
        |at: usize| bytes[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
    let mut quotes = memchr::memchr_iter(b'"', bytes).skip(1);
    quotes.find(|at| !is_escaped(*at)).map_or(bytes.len(), |at| at + 1)
}

/// A copy that is JSON if the original only has bytes that are not UTF-8, or the names that Python
/// writes for numbers which JSON lacks. Every value keeps its place.
pub(crate) fn mend(almost: &[u8]) -> Vec<u8> {
    let mut mended = Vec::with_capacity(almost.len());
    for chunk in almost.utf8_chunks() {
        mended.extend_from_slice(chunk.valid().as_bytes());
        mended.extend(chunk.invalid().iter().map(|_| b'?'));
    }
    let mut at = 0;
    while let Some(rest) = mended.get_mut(at..).filter(|rest| !rest.is_empty()) {
        let is_next = |name: &&str| rest.starts_with(name.as_bytes());
        if let Some(name) = ["NaN", "Infinity", "-Infinity"].into_iter().find(is_next) {
            rest[..name.len()].fill(b' ');
            rest[..2].copy_from_slice(b"-1");
        }
        at += if rest[0] == b'"' { string_length(rest) } else { 1 };
    }
    mended
}

pub(crate) fn quote(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

/// A fast path for the common escapes, with one copy. `None` if there is any other escape.
fn unescape_short(mut rest: &str) -> Option<String> {
    let mut text = String::with_capacity(rest.len());
    while let Some(at) = memchr::memchr(b'\\', rest.as_bytes()) {
        text.push_str(&rest[..at]);
        text.push(match rest.as_bytes().get(at + 1)? {
            b'n' => '\n',
            b't' => '\t',
            b'r' => '\r',
            same @ (b'"' | b'\\' | b'/') => char::from(*same),
            _ => return None,
        });
        rest = &rest[at + 2..];
    }
    Some(text + rest)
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
