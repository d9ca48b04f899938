//! Reads a trace file line by line, and keeps only the requests that are wanted.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::format::{Entry, Format, MOONCAKE};
use super::rows::Syntax;
use super::{TimeUnit, Trace};

/// For a trace that says nothing about prefixes.
const PLAIN_BLOCK_TOKENS: u32 = 512;
/// A mean gap under this many milliseconds is 200 requests a second, which few traces reach.
const IMPLAUSIBLE_GAP: f64 = 5.0;
/// Nor does a whole trace pass in under a second at over 20 requests a second.
const IMPLAUSIBLE_SPAN: f64 = 1000.0;
const IMPLAUSIBLE_GAP_IN_SPAN: f64 = 50.0;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: std::io::Error },
    #[error("{}, line {line}: {problem}", path.display())]
    Invalid { path: PathBuf, line: usize, problem: String },
}

/// Which of a file's requests to keep.
#[derive(Clone, Copy, Debug)]
pub struct Excerpt {
    /// The earliest are kept.
    pub requests: usize,
    /// Of a prompt and its reply together.
    pub max_tokens: u32,
    /// `None` for the format's own.
    pub unit: Option<TimeUnit>,
}

/// A trace, and how its file was understood.
#[derive(Debug, PartialEq)]
pub struct Reading {
    pub trace: Trace,
    pub format: &'static str,
    /// `None` for dates.
    pub unit: Option<TimeUnit>,
    /// Every row of the file, kept or not.
    pub rows: usize,
    /// Rows with no tokens to replay.
    pub empty: usize,
    pub too_long: usize,
}

/// What is known of a file so far. The unit and the block size come from all rows, kept or not.
struct Scan {
    excerpt: Excerpt,
    syntax: Syntax,
    format: &'static Format,
    kept: Vec<Entry>,
    rows: usize,
    empty: usize,
    too_long: usize,
    tokens_per_id: Option<u32>,
    least_ticks: f64,
    most_ticks: f64,
    has_decimals: bool,
}

impl Trace {
    /// Every request of the file.
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        Ok(Excerpt::ALL.read(path)?.trace)
    }
}

impl Excerpt {
    pub const ALL: Self = Self { requests: usize::MAX, max_tokens: u32::MAX, unit: None };

    /// The format is told from the first line.
    pub fn read(self, path: &Path) -> Result<Reading, TraceError> {
        let unreadable = |reason| TraceError::Unreadable { path: path.into(), reason };
        let invalid = |line, problem| TraceError::Invalid { path: path.into(), line, problem };
        let text = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(File::open(path).map_err(unreadable)?);
        let (mut scan, mut number) = (None::<Scan>, 0);
        for lines in BufReader::new(text).lines() {
            for line in lines.map_err(unreadable)?.trim_end_matches('\r').split('\r') {
                number += 1;
                // Files that were concatenated have a byte order mark where each began.
                let line = &*tailwise_core::without_bom(line);
                if line.chars().all(|letter| letter.is_whitespace() || ",;".contains(letter)) {
                    continue;
                }
                match &mut scan {
                    Some(scan) => scan.add(line),
                    None => Scan::begin(self, line).map(|begun| scan = Some(begun)),
                }
                .map_err(|problem| invalid(number, problem))?;
            }
        }
        let scan = scan.filter(|scan| scan.rows > scan.empty);
        Ok(scan.ok_or_else(|| invalid(1, "there are no requests with tokens".into()))?.finish())
    }
}

impl Scan {
    fn begin(excerpt: Excerpt, line: &str) -> Result<Self, String> {
        let mut syntax = Syntax::of(line);
        let format = Format::of(&syntax.row(line)?)?;
        if format.unit.is_none() && excerpt.unit.is_some() {
            return Err("its times are dates, which take no unit".into());
        }
        let mut scan = Self {
            excerpt,
            syntax,
            format,
            kept: Vec::new(),
            rows: 0,
            empty: 0,
            too_long: 0,
            tokens_per_id: None,
            least_ticks: f64::MAX,
            most_ticks: 0.0,
            has_decimals: false,
        };
        if matches!(scan.syntax, Syntax::Json) {
            scan.add(line)?;
        }
        Ok(scan)
    }

    fn add(&mut self, line: &str) -> Result<(), String> {
        self.rows += 1;
        let Some(entry) = self.format.entry(&self.syntax.row(line)?)? else {
            self.empty += 1;
            return Ok(());
        };
        let Entry { ticks, is_decimal, call } = &entry;
        self.least_ticks = self.least_ticks.min(*ticks);
        self.most_ticks = self.most_ticks.max(*ticks);
        self.has_decimals |= is_decimal;
        if !call.block_ids.is_empty() {
            let tokens_per_id = call.input_tokens.div_ceil(call.block_ids.len() as u32);
            self.tokens_per_id = self.tokens_per_id.max(Some(tokens_per_id));
        }
        if call.input_tokens + call.output_tokens > self.excerpt.max_tokens {
            self.too_long += 1;
            return Ok(());
        }
        self.kept.push(entry);
        if self.kept.len() / 2 > self.excerpt.requests {
            self.keep_earliest();
        }
        Ok(())
    }

    fn keep_earliest(&mut self) {
        self.kept.sort_by(|a, b| a.ticks.total_cmp(&b.ticks).then(a.call.at.cmp(&b.call.at)));
        self.kept.truncate(self.excerpt.requests);
    }

    /// A Unix time tells its own unit, whatever the format's is and however far apart the rows are.
    fn unit(&self) -> Option<TimeUnit> {
        let told = self.excerpt.unit.or(TimeUnit::of_unix_time(self.least_ticks));
        told.or(self.looks_like_seconds().then_some(TimeUnit::Seconds)).or(self.format.unit)
    }

    /// Many tools write Mooncake's fields with seconds in place of its whole milliseconds. Their
    /// times are decimals, and as milliseconds they would be implausibly dense.
    fn looks_like_seconds(&self) -> bool {
        let span = self.most_ticks - self.least_ticks;
        let gap = span / (self.rows - self.empty) as f64;
        let least_gap =
            if span < IMPLAUSIBLE_SPAN { IMPLAUSIBLE_GAP_IN_SPAN } else { IMPLAUSIBLE_GAP };
        self.format.name == MOONCAKE.name && self.has_decimals && gap < least_gap
    }

    fn finish(mut self) -> Reading {
        self.keep_earliest();
        let unit = self.unit();
        let inferred = self.tokens_per_id.map_or(PLAIN_BLOCK_TOKENS, u32::next_power_of_two);
        let block_tokens = self.format.block_tokens.unwrap_or(inferred);
        let mut unused_ids = (0..u64::MAX).rev();
        let call = |Entry { ticks, mut call, .. }| {
            call.at = unit.map_or(call.at, |unit| unit.duration(ticks));
            let blocks = call.input_tokens.div_ceil(block_tokens) as usize;
            call.block_ids.resize_with(blocks, || unused_ids.next().unwrap_or(0));
            call
        };
        Reading {
            trace: Trace { block_tokens, calls: self.kept.into_iter().map(call).collect() },
            format: self.format.name,
            unit,
            rows: self.rows,
            empty: self.empty,
            too_long: self.too_long,
        }
    }
}
