//! The end user for whom a client sends a request.

use std::sync::Arc;

use http::HeaderMap;
use tailwise_protocol::RequestView;
use xxhash_rust::xxh3::xxh3_64;

/// Open WebUI sends these with `ENABLE_FORWARD_USER_INFO_HEADERS`.
const HEADERS: [&str; 3] =
    ["x-openwebui-user-email", "x-openwebui-user-id", "x-openwebui-user-name"];
/// Every record stores it.
const MAX_BYTES: usize = 128;

pub(crate) fn end_user(view: &RequestView<'_>, headers: &HeaderMap) -> Option<Arc<str>> {
    let header = |name: &str| headers.get(name).filter(|value| !value.is_empty());
    let in_header =
        || Some(String::from_utf8_lossy(HEADERS.into_iter().find_map(header)?.as_ref()));
    let named = view.end_user().or_else(in_header)?;
    let name = named.trim();
    (!name.is_empty()).then(|| shortened(name).replace(char::is_control, " ").into())
}

/// A long name ends in a hash of all of it, so that two which begin alike stay two.
fn shortened(name: &str) -> String {
    if name.len() <= MAX_BYTES {
        return name.into();
    }
    let hash = format!("~{:016x}", xxh3_64(name.as_bytes()));
    format!("{}{hash}", &name[..name.floor_char_boundary(MAX_BYTES - hash.len())])
}
