//! Reading an HTTP body whole, within a limit.

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;

/// A long body is gathered in parts of about this size. One buffer that doubled as it grew would
/// take up to three times the memory that is counted for it. A stated length is trusted this far
/// before the bytes come.
const PART_BYTES: usize = 1 << 20;

pub enum ReadError {
    TooLarge,
    NoRoom,
    Broken(hyper::Error),
}

/// `has_room` is asked before the body grows to each new length.
pub async fn read_whole(
    body: &mut Incoming,
    limit: u64,
    mut has_room: impl FnMut(usize) -> bool,
) -> Result<Bytes, ReadError> {
    let stated = body.size_hint().lower();
    if stated > limit {
        return Err(ReadError::TooLarge);
    }
    let (mut full_parts, mut part, mut length) = (Vec::new(), Vec::new(), 0);
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame.map_err(ReadError::Broken)?.into_data() else { continue };
        length += data.len();
        if length as u64 > limit {
            return Err(ReadError::TooLarge);
        } else if !has_room(length) {
            return Err(ReadError::NoRoom);
        }
        if length == data.len() {
            if body.is_end_stream() {
                return Ok(data);
            }
            part.reserve(stated.min(PART_BYTES as u64) as usize);
        } else if part.len() + data.len() > PART_BYTES {
            full_parts.push(std::mem::replace(&mut part, Vec::with_capacity(PART_BYTES)));
        }
        part.extend_from_slice(&data);
    }
    if full_parts.is_empty() {
        return Ok(part.into());
    }
    let mut whole = Vec::with_capacity(length);
    full_parts.into_iter().chain([part]).for_each(|part| whole.extend_from_slice(&part));
    Ok(whole.into())
}
