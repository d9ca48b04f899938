//! Reads a file of real prompts: JSON objects with `prompt` or `messages`, or lines of text.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Value, json};

/// The file is held in memory. This is about sixteen million tokens.
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    /// As a chat completion takes them. Never empty.
    pub messages: Vec<Value>,
    /// What a right answer contains.
    pub expected: Option<String>,
}

/// No message quotes a prompt.
#[derive(Debug, thiserror::Error)]
pub enum PromptFileError {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: String },
    #[error("{}, line {line}: {problem}", path.display())]
    Invalid { path: PathBuf, line: usize, problem: String },
}

impl Prompt {
    pub fn from_user(text: &str) -> Self {
        Self { messages: vec![json!({"role": "user", "content": text})], expected: None }
    }

    /// Every prompt of the file, in order. There is at least one.
    pub fn read_all(path: &Path) -> Result<Vec<Self>, PromptFileError> {
        let unreadable = |reason| PromptFileError::Unreadable { path: path.into(), reason };
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if ["csv", "tsv", "xlsx"].iter().any(|table| extension == *table) {
            return Err(unreadable("it is a table; save it as JSONL, or one prompt a line".into()));
        }
        let text = decode(path).map_err(unreadable)?;
        let start = text.trim_start();
        let is_json = ["json", "jsonl", "ndjson"].iter().any(|json| extension == *json)
            || start.strip_prefix('[').unwrap_or(start).trim_start().starts_with('{');
        let prompts = if is_json {
            from_json(&text).map_err(|(line, problem)| PromptFileError::Invalid {
                path: path.into(),
                line,
                problem,
            })?
        } else {
            text.lines()
                .map(str::trim)
                .filter(|line| !line.is_empty())
                .map(Self::from_user)
                .collect()
        };
        if prompts.is_empty() {
            return Err(unreadable("it holds no prompts".into()));
        }
        Ok(prompts)
    }

    /// The text of its messages, for an API that takes no roles.
    pub fn text(&self) -> String {
        let texts = self.messages.iter().flat_map(|message| match &message["content"] {
            Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
            content => Vec::from_iter(content.as_str()),
        });
        texts.collect::<Vec<_>>().join("\n\n")
    }

    fn from_object(object: &Value) -> Result<Self, &'static str> {
        let has_role = |message: &Value| message["role"].is_string();
        let messages = match (&object["prompt"], &object["messages"]) {
            (Value::String(text), Value::Null) if !text.trim().is_empty() => {
                Self::from_user(text).messages
            }
            (_, Value::Array(list)) if !list.is_empty() && list.iter().all(has_role) => {
                list.clone()
            }
            (Value::Null, Value::Null) => {
                return Err("write an object with \"prompt\" or \"messages\"");
            }
            (_, Value::Null) => return Err("write \"prompt\" as text that is not empty"),
            _ => {
                return Err(
                    "write \"messages\" as a list of objects with \"role\" and \"content\"",
                );
            }
        };
        let expected = match &object["expected"] {
            Value::Null => None,
            Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
            plain @ (Value::Number(_) | Value::Bool(_)) => Some(plain.to_string()),
            _ => return Err("write \"expected\" as the text that a right answer contains"),
        };
        Ok(Self { messages, expected })
    }
}

/// The file's text, with `\n` for each line ending.
fn decode(path: &Path) -> Result<String, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file);
    let mut bytes = Vec::new();
    decoder.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("it is over {} MiB; keep fewer prompts", MAX_BYTES >> 20));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text; save it as UTF-8")?;
    Ok(tailwise_core::without_bom(&text).replace("\r\n", "\n").replace('\r', "\n"))
}

/// Objects one after another, or in a list. On failure, returns the line and the problem.
fn from_json(text: &str) -> Result<Vec<Prompt>, (usize, String)> {
    let mut prompts = Vec::new();
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    loop {
        let rest = text[values.byte_offset()..].trim_start();
        let line = || text[..text.len() - rest.len()].matches('\n').count() + 1;
        match values.next() {
            None => return Ok(prompts),
            Some(Err(error)) => return Err((line(), format!("it is not JSON: {error}"))),
            Some(Ok(Value::Array(list))) => {
                for (object, number) in list.iter().zip(1..) {
                    let prompt = Prompt::from_object(object);
                    prompts.push(prompt.map_err(|fix| (line(), format!("entry {number}: {fix}")))?);
                }
            }
            Some(Ok(object)) => {
                prompts.push(Prompt::from_object(&object).map_err(|fix| (line(), fix.into()))?);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<Prompt>, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), bytes).unwrap();
        Prompt::read_all(&folder.path().join(name)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let first = r#"{"prompt": "Où?", "expected": 4}"#;
        let second = r#"{"messages": [{"role": "user", "content": "[b]"}], "id": 7}"#;
        let answered = Prompt { expected: Some("4".into()), ..Prompt::from_user("Où?") };
        for (text, first) in [
            (format!("{first}\n\n{second}"), answered.clone()),
            (format!("[\n{first},\n{second}\n]\n"), answered),
            ("\nOù? \n \n[b]\n".into(), Prompt::from_user("Où?")),
        ] {
            let utf16 =
                format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            let texts =
                [text.replace('\n', "\r\n"), text.replace('\n', "\r"), format!("\u{feff}{text}")];
            for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
                assert_eq!(read("p.txt", bytes), Ok(vec![first.clone(), Prompt::from_user("[b]")]));
            }
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_line_and_without_its_text() {
        for (name, bytes, problem) in [
            ("p", &b"{\"prompt\": \"a\"}\n\n{\"text\": \"secret\"}"[..], "line 3: write an object"),
            ("p", b"{\"prompt\": \"a\"}\n{\"prompt\": \"secret\n", "line 2: it is not JSON"),
            (
                "p",
                b"[{\"prompt\": \"a\"}, {\"messages\": [\"secret\"]}]",
                "entry 2: write \"messages\"",
            ),
            ("p", b"{\"prompt\": \"secret\", \"expected\": []}", "write \"expected\""),
            ("p.jsonl", b"secret\n{\"prompt\": \"a\"}", "line 1: it is not JSON"),
            ("p.csv", b"prompt,expected\nsecret,b", "it is a table"),
            ("p", b"secret caf\xe9", "save it as UTF-8"),
            ("p", b" \n", "no prompts"),
        ] {
            let error = read(name, bytes).unwrap_err();
            assert!(error.contains(problem) && !error.contains("secret"), "{error}");
        }
    }
}
