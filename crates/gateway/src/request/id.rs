use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};

const HEADER: HeaderName = HeaderName::from_static("x-request-id");
const MAX_BYTES: usize = 128;

/// The client's `x-request-id` if that is a plain token, so that logs join up; else a new one.
#[derive(Clone, Debug)]
pub(crate) struct RequestId(HeaderValue);

impl RequestId {
    pub fn of(headers: &HeaderMap) -> Self {
        let is_plain = |id: &&[u8]| {
            id.len() <= MAX_BYTES
                && id.first().is_some_and(u8::is_ascii_alphanumeric)
                && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte))
        };
        // A copy, since the header's own bytes would keep the connection's read buffer alive.
        let id = match headers.get(HEADER).map(HeaderValue::as_bytes).filter(is_plain) {
            Some(given) => HeaderValue::from_bytes(given),
            None => format!("req_{:032x}", fastrand::u128(..)).try_into(),
        };
        Self(id.unwrap_or(HeaderValue::from_static("req")))
    }

    /// For a request that has been [stamped](Self::stamp), whose id need not be checked or copied.
    pub fn stamped_on(headers: &HeaderMap) -> Self {
        headers.get(HEADER).cloned().map_or_else(|| Self::of(headers), Self)
    }

    pub fn text(&self) -> Arc<str> {
        self.0.to_str().unwrap_or_default().into()
    }

    pub fn stamp(&self, headers: &mut HeaderMap) {
        headers.insert(HEADER, self.0.clone());
    }
}
