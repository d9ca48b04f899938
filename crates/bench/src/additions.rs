//! The system prompt and the extra body fields that the user adds to every request.
//!
//! Either may hold a prompt or a secret, so a result keeps only enough to recognise them.

use std::convert::Infallible;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::Results;

/// Several times the longest context of any model.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// With another value in one of these, the reply could not be measured, or not as the result says.
const RESERVED_FIELDS: [&str; 5] = ["model", "messages", "prompt", "stream", "n"];
const SYSTEM: &str = "--system";
const EXTRA_BODY: &str = "--extra-body";

/// A flag's value: the text itself, or `@FILE`.
#[derive(Clone)]
pub enum Source {
    Text(String),
    File(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Fingerprint {
    pub hash: String,
    pub path: Option<PathBuf>,
    /// An extra body that holds only numbers and switches is kept whole.
    pub settings: Option<Value>,
}

#[derive(Default)]
pub struct Additions {
    pub(crate) system: Option<(String, Fingerprint)>,
    pub(crate) extra_body: Option<(Map<String, Value>, Fingerprint)>,
}

impl FromStr for Source {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(text.strip_prefix('@').map_or(Self::Text(text.into()), |path| Self::File(path.into())))
    }
}

impl Source {
    fn read(self) -> anyhow::Result<(String, Option<PathBuf>)> {
        let path = match self {
            Self::Text(text) => return Ok((text, None)),
            Self::File(path) => path,
        };
        let mut text = String::new();
        let size = File::open(&path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(size as u64 <= MAX_FILE_BYTES, "{} is over 64 MiB", path.display());
        let text = tailwise_core::without_bom(&text).trim_end().into();
        Ok((text, Some(std::path::absolute(path)?)))
    }
}

impl Additions {
    pub fn read(system: Option<Source>, extra_body: Option<Source>) -> anyhow::Result<Self> {
        Ok(Self {
            system: system.map(read_system).transpose().context(SYSTEM)?,
            extra_body: extra_body.map(read_extra_body).transpose().context(EXTRA_BODY)?,
        })
    }

    /// Those that `earlier` was measured with, from the flags or else from where it says they are.
    pub fn read_again(
        earlier: &Results,
        system: Option<Source>,
        extra_body: Option<Source>,
    ) -> anyhow::Result<Self> {
        let source = |flag, given: Option<Source>, known: &Option<Fingerprint>| match (given, known)
        {
            (None, None) => Ok(None),
            (Some(_), None) => bail!("that result was measured without {flag}"),
            (Some(given), Some(_)) => Ok(Some(given)),
            (None, Some(Fingerprint { settings: Some(settings), .. })) => {
                Ok(Some(Source::Text(settings.to_string())))
            }
            (None, Some(Fingerprint { path: Some(path), .. })) => {
                Ok(Some(Source::File(path.clone())))
            }
            (None, Some(_)) => bail!("give {flag} again, as the result keeps only its hash"),
        };
        let additions = Self::read(
            source(SYSTEM, system, &earlier.system)?,
            source(EXTRA_BODY, extra_body, &earlier.extra_body)?,
        )?;
        let [system, extra_body] = additions.fingerprints();
        for (flag, now, then) in
            [(SYSTEM, system, &earlier.system), (EXTRA_BODY, extra_body, &earlier.extra_body)]
        {
            let is_same = now.zip(then.as_ref()).is_none_or(|(now, then)| now.hash == then.hash);
            ensure!(is_same, "{flag} has changed since that result was measured");
        }
        Ok(additions)
    }

    /// Of the system prompt and of the extra body.
    pub(crate) fn fingerprints(&self) -> [Option<Fingerprint>; 2] {
        [
            self.system.as_ref().map(|it| it.1.clone()),
            self.extra_body.as_ref().map(|it| it.1.clone()),
        ]
    }

    pub(crate) fn have_text(&self) -> bool {
        self.system.is_some() || self.extra_body.as_ref().is_some_and(|it| it.1.settings.is_none())
    }

    pub(crate) fn sets(&self, field: &str) -> bool {
        self.extra_body.as_ref().is_some_and(|it| it.0.get(field).is_some_and(|it| !it.is_null()))
    }

    /// A null takes its field out, for a server that refuses that field.
    pub(crate) fn extend(&self, body: &mut Map<String, Value>) {
        for (name, value) in self.extra_body.iter().flat_map(|(fields, _)| fields) {
            match value {
                Value::Null => body.shift_remove(name),
                value => body.insert(name.clone(), value.clone()),
            };
        }
    }
}

fn read_system(source: Source) -> anyhow::Result<(String, Fingerprint)> {
    let (text, path) = source.read()?;
    let fingerprint = Fingerprint { hash: hash(&text), path, settings: None };
    Ok((text, fingerprint))
}

fn read_extra_body(source: Source) -> anyhow::Result<(Map<String, Value>, Fingerprint)> {
    const EXAMPLE: &str = r#"write a JSON object, such as '{"top_p": 0.9}'"#;
    let (text, path) = source.read()?;
    let mut body: Value = serde_json::from_str(&text).context(EXAMPLE)?;
    body.sort_all_objects();
    let fields = body.as_object().context(EXAMPLE)?.clone();
    if let Some(name) = RESERVED_FIELDS.iter().find(|name| fields.contains_key(**name)) {
        bail!("leave out {name:?}, which the benchmark decides");
    }
    ensure!(!fields.contains_key("temperature"), "set the temperature with --temperature");
    let hash = hash(&body.to_string());
    Ok((fields, Fingerprint { hash, path, settings: Some(body).filter(is_textless) }))
}

/// A list of numbers may be a prompt's tokens.
fn is_textless(value: &Value) -> bool {
    match value {
        Value::String(_) | Value::Array(_) => false,
        Value::Object(fields) => fields.values().all(is_textless),
        _ => true,
    }
}

pub(crate) fn hash(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

/// A command line without the user's text, and without its URLs' queries, which may hold a key.
pub(crate) fn recordable(command: &[String]) -> Vec<String> {
    let value_of = |flag: &str, value: &str| match flag {
        SYSTEM | EXTRA_BODY if !value.starts_with('@') => "WITHHELD".into(),
        "--url" => value.split(['?', '#']).next().unwrap_or_default().to_owned(),
        _ => value.into(),
    };
    let before = [""].into_iter().chain(command.iter().map(String::as_str));
    let word = |(before, word): (&str, &String)| {
        let word = value_of(before, word);
        match word.split_once('=') {
            Some((flag, value)) => format!("{flag}={}", value_of(flag, value)),
            None => word,
        }
    };
    before.zip(command).map(word).collect()
}
