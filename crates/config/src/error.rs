//! Errors that give the line, the key and the fix. None quotes the file, which may hold secrets.

use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

/// In bytes. A longer word is never quoted in an error, as it may be a generated key.
const LONGEST_WORD: usize = 16;
const LONG_PERIODS: [&str; 3] = ["_per_day", "_per_week", "_per_month"];
/// In a shorter name, one other letter makes another word: `host` is not a misspelt `cost`.
const SHORTEST_WITH_WRONG_LETTER: usize = 6;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: String },
    #[error("{}, line {line}: {key}: {fix}", path.display())]
    Invalid { path: PathBuf, line: usize, key: String, fix: String },
    #[error("{0}")]
    Flags(String),
}

/// A fault at a key, before its line is known.
pub(crate) struct Problem {
    key: Vec<String>,
    pub fix: String,
}

impl Problem {
    pub fn new(key: &[&str], fix: impl Into<String>) -> Self {
        Self { key: key.iter().map(|part| (*part).to_owned()).collect(), fix: fix.into() }
    }

    /// For a table that was sent on its own, such as `[tenants.NAME]`.
    pub fn within_table(self) -> String {
        match self.key.get(2) {
            Some(key) => format!("{key}: {}", self.fix),
            None => self.fix,
        }
    }

    pub fn locate(self, path: &Path, text: &str) -> Error {
        let (root, _) = DeTable::parse_recoverable(text);
        let mut table = Some(root.get_ref());
        let mut offset = 0;
        for part in &self.key {
            let Some((key, value)) = table.and_then(|table| table.get_key_value(part.as_str()))
            else {
                break;
            };
            offset = key.span().start;
            table = value.get_ref().as_table();
        }
        Error::at(path, text, offset, &self.key, self.fix)
    }
}

impl Error {
    pub(crate) fn from_toml(path: &Path, text: &str, error: &toml::de::Error) -> Self {
        let mut offset = error.span().map_or(0, |span| span.start);
        // An error in a table points at its header's `[`. Move into the header to find its key.
        if let Some(header) = text.get(offset..).filter(|rest| rest.starts_with('[')) {
            offset += header.find([']', '\n']).unwrap_or(0);
        }
        let (root, syntax_errors) = DeTable::parse_recoverable(text);
        // The parser drops a repeated key, so the nearest one that is left is some other.
        if let Some(repeated) = error.span().and_then(|span| text.get(span))
            && error.message() == "duplicate key"
        {
            let fix = "it is written twice; keep one, and put all of a table's keys under it";
            return Self::at(
                path,
                text,
                offset,
                &[repeated.trim_matches(['"', '\'']).into()],
                fix.into(),
            );
        }
        let key = key_before(root.get_ref(), offset).map(|(_, key)| key).unwrap_or_default();
        let fix = if syntax_errors.is_empty() {
            let written = error.span().and_then(|span| text.get(span)).unwrap_or_default();
            explain(&without_value(error.message(), written, &key), &key)
        } else if let Some(character) = lookalike_near(text, offset) {
            format!(
                "not valid TOML: the line has {}; retype its spaces and quotes",
                character.escape_unicode()
            )
        } else {
            format!("not valid TOML: {}", error.message())
        };
        Self::at(path, text, offset, &key, fix)
    }

    fn at(path: &Path, text: &str, offset: usize, key: &[String], fix: String) -> Self {
        let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let is_bare = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        let spell = |part: &String| {
            if part.chars().all(is_bare) && !part.is_empty() {
                part.clone()
            } else {
                format!("{part:?}")
            }
        };
        let key = match key {
            [] => "the file".to_owned(),
            parts => parts.iter().map(spell).collect::<Vec<_>>().join("."),
        };
        Self::Invalid {
            path: path.into(),
            line,
            key: without_passwords(&key),
            fix: without_passwords(&fix),
        }
    }
}

/// Hides the user and password of each URL in a message. A password may hold any character, so it
/// is taken to run to the last `@` before a closing quote. The placeholder `PASSWORD` is kept.
pub fn without_passwords(message: &str) -> String {
    let mut parts = message.split("://");
    let mut hidden = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let url = part.split("\" ").next().unwrap_or(part);
        hidden += "://";
        match url.rfind('@').filter(|at| &url[..*at] != ":PASSWORD") {
            Some(at) => hidden.extend(["***", &part[at..]]),
            None => hidden += part,
        }
    }
    hidden
}

/// Removes the offending value from a message, since a misplaced value may be a secret. Only a
/// short word where a word is expected stays, as it is probably a misspelling.
fn without_value(message: &str, written: &str, key: &[String]) -> String {
    let mismatch = ["invalid type: ", "invalid value: "]
        .iter()
        .find_map(|prefix| message.strip_prefix(prefix));
    if let Some((found, expected)) = mismatch.and_then(|rest| rest.rsplit_once(", expected ")) {
        let kind = found.split(['"', '`']).next().unwrap_or_default().trim_end();
        return format!("invalid type: {kind}, expected {expected}");
    }
    let may_be_secret =
        |value: &&str| value.len() > LONGEST_WORD || value.contains('@') || key == ["auth"];
    match DeValue::parse(written)
        .as_ref()
        .ok()
        .and_then(|value| value.get_ref().as_str())
        .filter(may_be_secret)
    {
        // Only the first occurrence: the message may go on to suggest a right spelling.
        Some(value) => message.replacen(&format!("{value:?}"), "the value", 1),
        None => message.into(),
    }
}

/// Text pasted from a web page has spaces and quotes that only look like TOML's.
fn lookalike_near(text: &str, offset: usize) -> Option<char> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |at| at + 1);
    let code = text[start..].split(['\n', '#']).next()?;
    code.chars().find(|c| (c.is_whitespace() && !c.is_ascii()) || "\u{200b}‘’“”".contains(*c))
}

/// The path of the last key that starts at or before `offset`, with where it starts.
fn key_before(table: &DeTable<'_>, offset: usize) -> Option<(usize, Vec<String>)> {
    let candidates = table.iter().filter_map(|(key, value)| {
        let inner = match value.get_ref() {
            DeValue::Table(inner) => key_before(inner, offset),
            _ => None,
        };
        let own = (key.span().start <= offset).then(|| (key.span().start, Vec::new()));
        let (start, mut path) = inner.or(own)?;
        path.insert(0, key.get_ref().to_string());
        Some((start, path))
    });
    candidates.max()
}

/// For a table that was sent as JSON.
pub(crate) fn explain_json(error: serde_path_to_error::Error<serde_json::Error>) -> String {
    format!("{}: {}", error.path(), explain(&error.inner().to_string(), &[]))
}

/// Puts serde's messages in the user's terms.
fn explain(message: &str, key: &[String]) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field") {
        let unknown = quoted.next().unwrap_or_default();
        let hint = match key {
            [table, _, _] if table == "models" => ". A model name with a dot needs quotes",
            _ if LONG_PERIODS.iter().any(|period| unknown.ends_with(period)) => {
                ". A tenant's limit for a day, a week or a month is its budget"
            }
            _ => "",
        };
        format!("unknown key; {}{hint}", suggest(unknown, &quoted.collect::<Vec<_>>()))
    } else if message.starts_with("missing field") {
        format!("add the missing key {}", quoted.next().unwrap_or_default())
    } else if let Some((_, expected)) = message
        .rsplit_once(", expected ")
        .filter(|_| key.len() <= 2 && key.first().is_some_and(|table| table == "tenants"))
    {
        // A value in place of a tenant's table is probably its API key, so it is not quoted.
        format!("expected {}", expected.replace("a map", "[tenants.NAME] tables"))
    } else {
        message
            .replace("expected a map", "expected a table of NAME = VALUE")
            .replace("sequence", "list")
    }
}

/// Names the one that was meant only where there is no doubt, since an operator will take the advice.
pub(crate) fn suggest(wrong: &str, known: &[&str]) -> String {
    match known.iter().filter(|name| is_misspelling(wrong, name)).collect::<Vec<_>>()[..] {
        [name] => format!("write {name}"),
        _ => format!("use one of: {}", known.join(", ")),
    }
}

/// One slip of the finger, apart from case and punctuation. More than that may be another meaning,
/// as `month` is to `minute` and `min` to `max`, and so is any other number.
fn is_misspelling(wrong: &str, name: &str) -> bool {
    let only = |text: &str, is_kept: fn(&char) -> bool| -> String {
        text.to_lowercase().chars().filter(is_kept).collect()
    };
    let [wrong, name] = [wrong, name].map(|text| only(text, |c| c.is_alphanumeric()));
    let has_wrong_letter = strsim::hamming(&wrong, &name) == Ok(1);
    strsim::damerau_levenshtein(&wrong, &name) <= 1
        && only(&wrong, char::is_ascii_digit) == only(&name, char::is_ascii_digit)
        && !(has_wrong_letter && name.len() < SHORTEST_WITH_WRONG_LETTER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggestion_never_changes_the_meaning() {
        for (wrong, name, is_suggested) in [
            ("token_per_minute", "tokens_per_minute", true),
            ("maxConcurrency", "max_concurrency", true),
            ("wieght", "weight", true),
            ("priorety", "priority", true),
            ("tokens_per_month", "tokens_per_minute", false),
            ("requests_per_second", "requests_per_minute", false),
            ("min_concurrency", "max_concurrency", false),
            ("queue_timeout_ms", "queue_timeout", false),
            ("cached_output", "cached_input", false),
            ("ttft_per_10k_tokens", "ttft_per_1k_tokens", false),
            ("ttlt", "ttft", false),
            ("qwen3-4b", "qwen3-8b", false),
        ] {
            assert_eq!(suggest(wrong, &[name]).starts_with("write"), is_suggested, "{wrong}");
        }
        assert_eq!(suggest("gpu", &["gpu-a", "gpu-b"]), "use one of: gpu-a, gpu-b");
    }
}
