//! The lines of a JSONL or CSV file as fields with names.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

const SEPARATORS: [u8; 3] = *b",;\t";

/// The text of each field, by its name.
pub(super) struct Row<'a>(Vec<(Cow<'a, str>, &'a str)>);

pub(super) enum Syntax {
    Json,
    Csv { cells: Box<Cells>, header: Vec<String> },
}

/// Splits one line at a time, so that a stray quote cannot swallow the rows after it.
pub(super) struct Cells {
    separator: u8,
    reader: csv_core::Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl<'a> Row<'a> {
    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, text)| *text)
    }
}

impl Syntax {
    pub fn of(first_line: &str) -> Self {
        if first_line.trim_start().starts_with('{') {
            return Self::Json;
        }
        let separator = first_line.trim().bytes().find(|byte| SEPARATORS.contains(byte));
        let mut cells = Box::new(Cells::new(separator.unwrap_or(b',')));
        Self::Csv { header: cells.split(first_line).into_iter().map(Into::into).collect(), cells }
    }

    pub fn row<'a>(&'a mut self, line: &'a str) -> Result<Row<'a>, String> {
        match self {
            Self::Json => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_str(line.trim())
                    .map_err(|error| {
                        let cause = error.to_string().replace(" line 1 column", " column");
                        format!("not a JSON row: {cause}")
                    })?;
                let field = |(name, value): (String, &'a RawValue)| {
                    (name.into(), value.get().trim_matches('"'))
                };
                Ok(Row(fields.into_iter().map(field).collect()))
            }
            Self::Csv { cells, header } => {
                let cells = cells.split(line);
                if cells.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
                    return Err(format!("it has more cells than the header's {}", header.len()));
                }
                Ok(Row(header.iter().map(|name| name.as_str().into()).zip(cells).collect()))
            }
        }
    }
}

impl Cells {
    fn new(separator: u8) -> Self {
        let reader = csv_core::ReaderBuilder::new().delimiter(separator).build();
        Self { separator, reader, text: Vec::new(), ends: Vec::new() }
    }

    fn split(&mut self, line: &str) -> Vec<&str> {
        // People put a space before an opening quote, where CSV would take the quote for text.
        let separator = char::from(self.separator);
        let line = if line.contains(" \"") {
            let parts: Vec<_> = line.split(separator).map(str::trim_start).collect();
            Cow::Owned(parts.join(&separator.to_string()))
        } else {
            line.into()
        };
        self.text.resize(line.len() + 1, 0);
        self.ends.resize(line.len() + 1, 0);
        self.reader.reset();
        let (_, _, bytes, ended) =
            self.reader.read_record(line.as_bytes(), &mut self.text, &mut self.ends);
        // Empty input tells the reader that the last cell has ended.
        let (.., last) =
            self.reader.read_record(&[], &mut self.text[bytes..], &mut self.ends[ended..]);
        let ends = &self.ends[..ended + last];
        let cell = |(start, end): (&usize, &usize)| {
            str::from_utf8(&self.text[*start..*end]).unwrap_or_default().trim()
        };
        [&0].into_iter().chain(ends).zip(ends).map(cell).collect()
    }
}
