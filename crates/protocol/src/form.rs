//! Finds the model in a multipart form. A form that another parser might read otherwise is refused.

use memchr::memmem;
use tailwise_core::Endpoint;

use crate::members::Member;
use crate::request::invalid;
use crate::{ApiError, RequestView, Rewrite};

const MAX_BOUNDARY_BYTES: usize = 70;

impl RequestView<'_> {
    pub fn scan_form(
        endpoint: Endpoint,
        content_type: &str,
        body: &[u8],
    ) -> Result<Self, ApiError> {
        let malformed = |why: &str| invalid(format!("the multipart form is malformed: {why}"));
        let boundary = parameter(content_type, "boundary")
            .filter(|boundary| boundary.len() <= MAX_BOUNDARY_BYTES);
        let delimiter =
            format!("--{}", boundary.ok_or_else(|| malformed("it needs one boundary"))?);
        let mut delimiters = memmem::find_iter(body, &delimiter);
        let first = delimiters.next().filter(|at| body[..*at].trim_ascii().is_empty());
        let mut start =
            first.ok_or_else(|| malformed("it must start with its boundary"))? + delimiter.len();
        let mut model = None;
        for next in delimiters {
            let (name, content) = part(&body[start..next])
                .ok_or_else(|| malformed("each part needs one plain name, and CRLF line ends"))?;
            let at = next - 2 - content.len()..next - 2;
            if name.eq_ignore_ascii_case("model")
                && (model.replace(at).is_some() || name != "model")
            {
                return Err(invalid("\"model\" must appear once, in lower case"));
            }
            start = next + delimiter.len();
        }
        if body[start..].trim_ascii_end() != b"--" {
            return Err(malformed("it must end with its closing boundary"));
        }
        let named = model.and_then(|at| Some((str::from_utf8(&body[at.clone()]).ok()?, at)));
        let (name, at) = named.ok_or_else(|| invalid("\"model\" is required, as a field"))?;
        let model = Member { name: "model".into(), is_exact: true, start: at.start, value: at };
        let rewrite = Rewrite { is_form: true, ..Rewrite::of(endpoint, vec![model]) };
        Ok(Self::opaque(name.to_owned(), rewrite))
    }
}

/// The name and the content of what lies between two delimiters.
fn part(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let bytes = bytes.strip_prefix(b"\r\n")?.strip_suffix(b"\r\n")?;
    let head_end = memmem::find(bytes, b"\r\n\r\n")?;
    let mut name = None;
    for line in str::from_utf8(&bytes[..head_end]).ok()?.split("\r\n") {
        let is_plain = !line.contains(['\r', '\n']) && !line.starts_with([' ', '\t']);
        let (header, value) = line.split_once(':').filter(|_| is_plain)?;
        if header.trim().eq_ignore_ascii_case("content-disposition")
            && name.replace(parameter(value, "name")?).is_some()
        {
            return None;
        }
    }
    Some((name?, &bytes[head_end + 4..]))
}

/// `None` unless the header has it exactly once, with no escapes and no encoded twin.
fn parameter<'a>(header: &'a str, wanted: &str) -> Option<&'a str> {
    let pairs = header.split(';').skip(1).filter_map(|pair| pair.split_once('='));
    let is_wanted = |key: &str| {
        key.split('*').next().is_some_and(|base| base.trim().eq_ignore_ascii_case(wanted))
    };
    let mut found = pairs.filter(|(key, _)| is_wanted(key));
    let (_, value) =
        found.next().filter(|(key, _)| !key.contains('*') && found.next().is_none())?;
    let value = value.trim();
    let value = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value);
    (!value.is_empty() && !value.contains(['"', '\\', '%'])).then_some(value)
}
