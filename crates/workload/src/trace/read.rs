//! Mooncake's JSONL and Azure's CSV.

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::civil::DateTime;
use serde::Deserialize;

use super::{Call, Trace};

/// For a trace that says nothing about prefixes.
const PLAIN_BLOCK_TOKENS: u32 = 512;
const MAX_TOKENS: u32 = 1 << 24;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: std::io::Error },
    #[error("{}, line {line}: {problem}", path.display())]
    Invalid { path: PathBuf, line: usize, problem: String },
}

#[derive(Deserialize)]
struct MooncakeRow {
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    #[serde(default)]
    hash_ids: Vec<u64>,
}

/// Where Azure's columns are, and what parts them.
struct Columns {
    separator: char,
    count: usize,
    indexes: [usize; 3],
}

impl Trace {
    /// The format is told from the first line.
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        let bytes = std::fs::read(path)
            .map_err(|reason| TraceError::Unreadable { path: path.into(), reason })?;
        Self::parse(&decoded(&bytes)).map_err(|(line, problem)| TraceError::Invalid {
            path: path.into(),
            line,
            problem,
        })
    }

    fn parse(text: &str) -> Result<Self, (usize, String)> {
        let ending = if text.contains('\n') { '\n' } else { '\r' };
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').split(ending).map(str::trim));
        let mut lines =
            lines.filter(|(_, line)| !line.trim_matches([',', ';']).is_empty()).peekable();
        let header = lines.next_if(|(_, line)| !line.starts_with('{'));
        let columns = header
            .map(|(number, line)| Columns::find(line).map_err(|why| (number, why)))
            .transpose()?;
        let mut calls = Vec::new();
        for (number, line) in lines {
            let call = columns.as_ref().map_or_else(|| mooncake_call(line), |it| it.call(line));
            calls.push(call.and_then(checked).map_err(|why| (number, why))?);
        }
        if calls.is_empty() {
            return Err((1, "there are no requests".into()));
        }
        calls.sort_by_key(|call| call.at);
        let hashed = calls.iter().filter(|call| !call.block_ids.is_empty());
        let block_tokens =
            hashed.map(|call| call.input_tokens.div_ceil(call.block_ids.len() as u32)).max();
        let block_tokens = block_tokens.map_or(PLAIN_BLOCK_TOKENS, u32::next_power_of_two);
        let mut unused_ids = (0..u64::MAX).rev();
        for call in &mut calls {
            let blocks = call.input_tokens.div_ceil(block_tokens) as usize;
            call.block_ids.resize_with(blocks, || unused_ids.next().unwrap_or(0));
        }
        Ok(Self { block_tokens, calls })
    }
}

/// Spreadsheets save UTF-16 as "Unicode text". Other bytes can only be in columns that are not read.
fn decoded(bytes: &[u8]) -> String {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into(),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}

fn checked(call: Call) -> Result<Call, String> {
    match (1..=MAX_TOKENS).contains(&call.input_tokens) && call.output_tokens <= MAX_TOKENS {
        true => Ok(Call { output_tokens: call.output_tokens.max(1), ..call }),
        false => Err(format!("a length must be from 1 to {MAX_TOKENS} tokens")),
    }
}

fn mooncake_call(line: &str) -> Result<Call, String> {
    let row: MooncakeRow = serde_json::from_str(line).map_err(|error| {
        format!("not a Mooncake row: {}", error.to_string().replace(" line 1 column", " column"))
    })?;
    let at = Duration::try_from_secs_f64(row.timestamp / 1000.0)
        .map_err(|_| "timestamp must be milliseconds from zero up")?;
    Ok(Call {
        at,
        input_tokens: row.input_length,
        output_tokens: row.output_length,
        block_ids: row.hash_ids,
    })
}

impl Columns {
    fn find(header: &str) -> Result<Self, String> {
        let separator = header.chars().find(|c| matches!(c, ',' | ';' | '\t')).unwrap_or(',');
        let index = |name: &str| {
            let at = cells(header, separator).position(|cell| cell.eq_ignore_ascii_case(name));
            at.ok_or_else(|| format!("neither a JSON row nor a CSV header with the column {name}"))
        };
        Ok(Self {
            separator,
            count: cells(header, separator).count(),
            indexes: [index("TIMESTAMP")?, index("ContextTokens")?, index("GeneratedTokens")?],
        })
    }

    fn call(&self, line: &str) -> Result<Call, String> {
        if cells(line, self.separator).skip(self.count).any(|cell| !cell.is_empty()) {
            return Err(format!("it has more cells than the header's {}", self.count));
        }
        let [time, input, output] =
            self.indexes.map(|at| cells(line, self.separator).nth(at).unwrap_or_default());
        let count = |cell: &str| {
            let whole = cell.strip_suffix(".0").unwrap_or(cell);
            whole.parse().map_err(|_| format!("{cell:?} is not a whole number of tokens"))
        };
        let dashed = time.replace('/', "-");
        let instant = dashed.parse::<jiff::Timestamp>().map(|instant| instant.as_duration());
        let since_1970 = instant.or_else(|_| {
            Ok::<_, jiff::Error>(
                dashed
                    .parse::<DateTime>()?
                    .duration_since(DateTime::constant(1970, 1, 1, 0, 0, 0, 0)),
            )
        });
        let at = since_1970.and_then(Duration::try_from);
        let at =
            at.map_err(|_| format!("{time:?} is not a time such as 2023-11-16 18:15:46.68"))?;
        Ok(Call {
            at,
            input_tokens: count(input)?,
            output_tokens: count(output)?,
            block_ids: Vec::new(),
        })
    }
}

fn cells(line: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let parts_cells = move |character| {
        is_quoted ^= character == '"';
        character == separator && !is_quoted
    };
    line.split(parts_cells).map(|cell| cell.trim().trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mooncake_rows_give_the_block_size() {
        let text = r#"{"timestamp": 1500, "input_length": 250, "output_length": 9, "hash_ids": [0, 1]}
            {"timestamp": 0, "input_length": 300, "output_length": 1, "hash_ids": [0, 1, 2]}"#;
        let trace = Trace::parse(text).unwrap();
        assert_eq!(trace.block_tokens, 128);
        let later = Call {
            at: Duration::from_millis(1500),
            input_tokens: 250,
            output_tokens: 9,
            block_ids: vec![0, 1],
        };
        assert_eq!(trace.calls[1], later);
    }

    #[test]
    fn azure_rows_share_no_prefix_however_they_were_saved() {
        let plain = "TIMESTAMP,ContextTokens,GeneratedTokens\n\
            2023-11-16 18:15:46.6805900,600,44\n2023-11-16 18:15:50.6805900,600,109\n";
        let trace = Trace::parse(plain).unwrap();
        assert_eq!(trace.calls[1].at - trace.calls[0].at, Duration::from_secs(4));
        assert!(trace.calls[0].block_ids.iter().all(|id| !trace.calls[1].block_ids.contains(id)));
        let saved = format!(
            "\u{feff}{};;\r\n",
            plain.to_lowercase().replace(',', ";").replace('\n', "\r\n")
        );
        let wide = "\u{feff}".encode_utf16().chain(plain.encode_utf16()).flat_map(u16::to_le_bytes);
        for text in [
            saved,
            decoded(&wide.collect::<Vec<_>>()),
            plain.replace('\n', "\r"),
            plain.replace('-', "/"),
            plain.replace(",600", ",600.0"),
            plain.replace("TIME", "Note,TIME").replace("2023-", "\"a, \"\"b\"\"\",2023-"),
        ] {
            assert_eq!(Trace::parse(&text).unwrap(), trace, "{text}");
        }
    }

    #[test]
    fn a_bad_row_is_named() {
        let header = "TIMESTAMP,ContextTokens,GeneratedTokens\n\n";
        for (text, line, cause) in [
            (format!("{header}16/11/2023,1,1"), 3, "is not a time"),
            (format!("{header}2023-11-16 18:00:00,1.5,1"), 3, "whole number"),
            (format!("{header}2023-11-16 18:00:00,\"1,396\",20"), 3, "\"1,396\" is not a whole"),
            (format!("{header}2023-11-16 18:00:00,1,396,20"), 3, "more cells than"),
            ("time,in,out".into(), 1, "the column TIMESTAMP"),
            (r#"{"timestamp":0,"input_length":1}"#.into(), 1, "output_length"),
        ] {
            let (at, problem) = Trace::parse(&text).unwrap_err();
            assert!(at == line && problem.contains(cause), "{at}: {problem}");
        }
    }
}
