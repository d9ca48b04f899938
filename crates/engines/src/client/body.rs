//! Reading an HTTP body whole, within a limit.

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;

/// A stated length is trusted this far before the bytes come.
const MAX_PREALLOCATION: u64 = 1 << 20;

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
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame.map_err(ReadError::Broken)?.into_data() else { continue };
        if (whole.len() + data.len()) as u64 > limit {
            return Err(ReadError::TooLarge);
        } else if !has_room(whole.len() + data.len()) {
            return Err(ReadError::NoRoom);
        }
        if whole.is_empty() {
            if body.is_end_stream() {
                return Ok(data);
            }
            whole.reserve(stated.min(MAX_PREALLOCATION) as usize);
        }
        whole.extend_from_slice(&data);
    }
    Ok(whole.into())
}
