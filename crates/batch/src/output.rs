//! The output: one line for each answer, only ever appended to.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::exchange::{MAX_REPLY_BYTES, Reply};
use crate::lines::BYTE_ORDER_MARK;
use crate::request::Problem;

const ID_PREFIX: &str = "batch_req_";
/// No line that was written here is longer: a reply, its `custom_id` and its error.
const MAX_LINE_BYTES: u64 = 4 * MAX_REPLY_BYTES;

/// A hash of an input line. Later versions must compute the same, to finish this one's runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Id([u8; 16]);

impl From<u128> for Id {
    fn from(hash: u128) -> Self {
        Self(hash.to_be_bytes())
    }
}

pub(crate) struct Answer<'a> {
    pub id: Id,
    pub line: u64,
    /// As JSON.
    pub custom_id: Option<&'a str>,
    pub reply: Option<&'a Reply>,
    pub problem: Option<&'a Problem>,
}

impl Answer<'_> {
    pub fn to_line(&self) -> String {
        let (id, line) = (u128::from_be_bytes(self.id.0), self.line);
        let custom_id = self.custom_id.unwrap_or("null");
        let response = self.reply.map_or("null".into(), |Reply { status, request_id, body }| {
            let (status, request_id) = (status.as_u16(), json!(request_id));
            format!(r#"{{"status_code":{status},"request_id":{request_id},"body":{body}}}"#)
        });
        let error = self.problem.map_or(Value::Null, |Problem { code, message }| {
            json!({"code": code, "message": format!("line {line}: {message}"), "line": line})
        });
        format!(
            r#"{{"id":"{ID_PREFIX}{id:032x}","custom_id":{custom_id},"response":{response},"error":{error}}}"#
        ) + "\n"
    }
}

/// What a later run reads of an answer.
#[derive(Deserialize)]
struct Written {
    id: String,
    error: Option<IgnoredAny>,
}

impl Written {
    /// Its id, and whether it is an error.
    fn read(line: &[u8]) -> Option<(Id, bool)> {
        let Self { id, error } = serde_json::from_slice(line).ok()?;
        let hash = u128::from_str_radix(id.strip_prefix(ID_PREFIX)?, 16).ok()?;
        Some((hash.into(), error.is_some()))
    }
}

/// The line of the output that has each answer.
pub(crate) type Answered = HashMap<Id, u64>;

pub(crate) struct Output {
    path: PathBuf,
    file: File,
    ending: Ending,
    pub succeeded: usize,
    pub failed: usize,
}

/// How the file ended when it was opened.
enum Ending {
    Whole,
    LacksNewline,
    /// A run was killed as it wrote the line that starts at this offset.
    Torn(u64),
}

impl Output {
    /// Nothing may be appended before [`Self::accept`].
    pub fn open(path: &Path, input: &File) -> anyhow::Result<(Self, Answered)> {
        let name = path.display();
        if let Ok(found) = path.metadata() {
            let input = input.metadata()?;
            ensure!(found.is_file(), "{name} is not a plain file, which --out must be");
            ensure!(
                (found.dev(), found.ino()) != (input.dev(), input.ino()),
                "{name} is the input; give another --out"
            );
        }
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another run is writing {name}"),
            locked => locked.with_context(|| format!("cannot lock {name}"))?,
        }
        let mut output =
            Self { path: path.into(), file, ending: Ending::Whole, succeeded: 0, failed: 0 };
        let answered = output.read().with_context(|| format!("cannot go on with {name}"))?;
        Ok((output, answered))
    }

    fn read(&mut self) -> anyhow::Result<Answered> {
        let (mut reader, mut answered) = (BufReader::new(&self.file), Answered::new());
        let (mut line, mut offset) = (Vec::new(), 0);
        for number in 1.. {
            line.clear();
            if (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii();
            let is_unended = !line.ends_with(b"\n") && reader.fill_buf()?.is_empty();
            self.ending = if is_unended { Ending::LacksNewline } else { Ending::Whole };
            match Written::read(text) {
                Some((id, is_error)) => {
                    if let Some(first) = answered.insert(id, number) {
                        bail!("its line {number} repeats line {first}; delete one");
                    }
                    *if is_error { &mut self.failed } else { &mut self.succeeded } += 1;
                }
                None if text.is_empty() => {}
                None if is_unended && is_torn(text, !answered.is_empty()) => {
                    self.ending = Ending::Torn(offset);
                }
                None => bail!(
                    "its line {number} is not an answer of tailwise batch; give another --out"
                ),
            }
            offset += line.len() as u64;
        }
        Ok(answered)
    }

    /// It is beside the output because the folder for temporary files is often in memory.
    pub fn scratch_file(&self) -> anyhow::Result<File> {
        let path = self.path.canonicalize()?;
        let folder = path.parent().unwrap_or(&path);
        tempfile::tempfile_in(folder)
            .with_context(|| format!("cannot make a scratch file in {}", folder.display()))
    }

    /// `unmatched` are the answers that no line of the input asked for.
    pub fn accept(&mut self, unmatched: &Answered, input: &Path) -> anyhow::Result<()> {
        if let Some(first) = unmatched.values().min() {
            bail!(
                "{} belongs to another input: {} lacks the request for {} of its {} answers, first \
                 for its line {first}. Give another --out or, if you have edited those requests, \
                 delete their answers",
                self.path.display(),
                input.display(),
                unmatched.len(),
                self.succeeded + self.failed,
            );
        }
        let mended = match self.ending {
            Ending::Whole => Ok(()),
            Ending::LacksNewline => self.file.write_all(b"\n"),
            Ending::Torn(offset) => self.file.set_len(offset),
        };
        mended.with_context(|| self.cannot_write())
    }

    /// Nothing is buffered, so a kill tears at most this line.
    pub fn append(&mut self, line: &[u8], is_error: bool) -> anyhow::Result<()> {
        self.file.write_all(line).with_context(|| self.cannot_write())?;
        *if is_error { &mut self.failed } else { &mut self.succeeded } += 1;
        Ok(())
    }

    pub fn sync(&self) -> anyhow::Result<()> {
        self.file.sync_data().with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

/// Someone else's file may lack its last newline too, and must not be cut.
fn is_torn(last_line: &[u8], follows_answers: bool) -> bool {
    let opening = format!(r#"{{"id":"{ID_PREFIX}"#);
    let opens_alike = last_line.iter().zip(opening.as_bytes()).all(|(a, b)| a == b);
    (follows_answers || opens_alike) && serde_json::from_slice::<IgnoredAny>(last_line).is_err()
}
