//! Reads the input once, and keeps an index of the lines that have no answer yet.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;

use anyhow::{bail, ensure};
use tailwise_core::Endpoint;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::lines::{Line, Lines};
use crate::order;
use crate::output::{Answer, Id};
use crate::request::{Problem, Request};
use crate::spool::{Span, Spool};

/// Four times the largest body that a gateway takes by default.
const MAX_LINE_BYTES: usize = 256 << 20;
/// The index of this many takes about a gigabyte.
const MAX_LINES: usize = 5_000_000;

pub(crate) struct Input {
    pub spool: Spool,
    /// Those that are not blank, answered or not.
    pub lines: usize,
    /// In the order to send them.
    pub jobs: Vec<Job>,
    /// The answers to lines that cannot be sent.
    pub refusals: Vec<Span>,
}

/// A line that is to be sent.
pub(crate) struct Job {
    pub id: Id,
    pub line: u64,
    pub custom_id: Span,
    pub endpoint: Endpoint,
    pub body: Span,
    /// The server errors that it has had, if it has had any, not counting those of an outage.
    pub faults: Option<u8>,
}

/// The line that first had each `custom_id`, by its hash.
#[derive(Default)]
struct CustomIds(HashMap<[u8; 16], u64>);

impl CustomIds {
    /// A later line gets no `custom_id`, so that each stands once in the output.
    fn claim(&mut self, request: &Request, line: u64) -> Result<String, Problem> {
        let custom_id = request.custom_id()?;
        match self.0.entry(xxh3_128(custom_id.as_bytes()).to_le_bytes()) {
            Entry::Vacant(free) => free.insert(line),
            Entry::Occupied(first) => {
                let message = format!("line {} has the custom_id {custom_id} too", first.get());
                return Err(Problem::new("duplicate_custom_id", message));
            }
        };
        Ok(custom_id)
    }
}

impl Input {
    pub fn read(
        file: File,
        scratch: File,
        mut is_answered: impl FnMut(Id) -> bool,
    ) -> anyhow::Result<Self> {
        let (mut spool, mut jobs, mut refusals) = (Spool::new(scratch), Vec::new(), Vec::new());
        let (mut reader, mut custom_ids) = (Lines::new(file, MAX_LINE_BYTES), CustomIds::default());
        let (mut lines, mut has_json, mut first_problem) = (0, false, None);
        while let Some(Line { number, text }) = reader.next()? {
            if text.is_some_and(<[u8]>::is_empty) {
                continue;
            }
            lines += 1;
            ensure!(lines <= MAX_LINES, "it has over {MAX_LINES} lines; split it");
            let request = text.ok_or_else(too_long).and_then(Request::parse);
            has_json |= request.is_ok();
            let text = text.unwrap_or_default();
            match check(request, number, &mut custom_ids) {
                Ok((custom_id, endpoint, body)) => {
                    let id = Id::from(xxh3_128(text));
                    if !is_answered(id) {
                        let custom_id = spool.push(custom_id.as_bytes())?;
                        let body = spool.push(body.as_bytes())?;
                        jobs.push(Job {
                            id,
                            line: number,
                            custom_id,
                            endpoint,
                            body,
                            faults: None,
                        });
                    }
                }
                Err((custom_id, problem)) => {
                    first_problem
                        .get_or_insert_with(|| format!("line {number}: {}", problem.message));
                    // Two bad lines may be the same text.
                    let id = Id::from(xxh3_128_with_seed(text, number));
                    if !is_answered(id) {
                        let custom_id = custom_id.as_deref();
                        let problem = Some(&problem);
                        let answer = Answer { id, line: number, custom_id, reply: None, problem };
                        refusals.push(spool.push(answer.to_line().as_bytes())?);
                    }
                }
            }
        }
        match first_problem {
            _ if has_json => {}
            Some(problem) => bail!("no line of it is a request; {problem}"),
            None => bail!("it is empty"),
        }
        drop(custom_ids);
        order::by_prefix(&mut jobs, &spool, |job| job.body)?;
        Ok(Self { spool, lines, jobs, refusals })
    }
}

fn too_long() -> Problem {
    Problem::new("request_too_large", format!("it is over {} MiB", MAX_LINE_BYTES >> 20))
}

/// Gives a line's `custom_id`, route and body, or else what is wrong and any `custom_id`.
fn check(
    request: Result<Request, Problem>,
    line: u64,
    custom_ids: &mut CustomIds,
) -> Result<(String, Endpoint, String), (Option<String>, Problem)> {
    let request = request.map_err(|problem| (None, problem))?;
    let custom_id = custom_ids.claim(&request, line).map_err(|problem| (None, problem))?;
    match request.endpoint().and_then(|endpoint| Ok((endpoint, request.body()?))) {
        Ok((endpoint, body)) => Ok((custom_id, endpoint, body)),
        Err(problem) => Err((Some(custom_id), problem)),
    }
}
