//! Reading the parts of a request, with errors that say where the fault is.

use crate::ApiError;
use crate::json::Json;

/// Of a client's name or value that an error quotes.
const MAX_QUOTED_CHARS: usize = 64;

/// Why a request has no chat completion. It begins with the path of the field, and may quote the
/// request, so it is for the client alone.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Untranslatable(pub(super) String);

pub(super) type Result<T = ()> = std::result::Result<T, Untranslatable>;

impl Untranslatable {
    pub(super) fn field(name: &str) -> Self {
        Self(format!("{} has no counterpart", clip(name)))
    }

    /// For an object whose `key` has a value that cannot be carried.
    pub(super) fn value(object: Json<'_>, key: &str) -> Self {
        let value = clip(object.get(key).unwrap_or(Json::NULL).raw());
        Self(format!("{key} is {value}, which has no counterpart"))
    }

    fn within(self, parent: &str) -> Self {
        Self(format!("{parent}.{}", self.0))
    }
}

impl From<ApiError> for Untranslatable {
    fn from(error: ApiError) -> Self {
        Self(error.message)
    }
}

fn clip(text: &str) -> String {
    text.chars().take(MAX_QUOTED_CHARS).collect()
}

/// Puts `name` before the path of any error.
pub(super) fn within<T>(name: &str, read: impl FnOnce() -> Result<T>) -> Result<T> {
    read().map_err(|error| error.within(name))
}

/// Reads the elements of the list that is called `name`. Null is an empty one.
pub(super) fn each<'a>(
    name: &str,
    list: Json<'a>,
    mut read: impl FnMut(Json<'a>) -> Result,
) -> Result {
    if !list.is_array() && !list.is_null() {
        return Err(Untranslatable(format!("{name} must be an array")));
    }
    list.elements().enumerate().try_for_each(|(at, element)| {
        read(element).map_err(|error| error.within(&format!("{name}[{at}]")))
    })
}

/// Reads the members of an object of options, but for those that are null.
pub(super) fn options<'a>(
    name: &str,
    object: Json<'a>,
    mut read: impl FnMut(&str, Json<'a>) -> Result,
) -> Result {
    if !object.is_object() {
        return Err(Untranslatable(format!("{name} must be an object")));
    }
    let mut stated = object.members().filter(|(_, value)| !value.is_null());
    within(name, || {
        stated.try_for_each(|(key, value)| read(&key.text().unwrap_or_default(), value))
    })
}

pub(super) fn member<'a>(object: Json<'a>, key: &str) -> Json<'a> {
    object.get(key).unwrap_or(Json::NULL)
}

/// The inside of a string, still escaped, so that it is carried without being decoded.
pub(super) fn string<'a>(object: Json<'a>, key: &str) -> Result<&'a str> {
    let text = member(object, key).inside_string();
    text.ok_or_else(|| Untranslatable(format!("{key} must be a string")))
}

/// An output limit that could not be read must not become no limit.
pub(super) fn check_count(name: &str, value: Json<'_>) -> Result {
    value.count().map(drop).ok_or_else(|| Untranslatable(format!("{name} must be a count")))
}

/// Empty if it has none.
pub(super) fn word(object: Json<'_>, key: &str) -> String {
    member(object, key).text().unwrap_or_default().into_owned()
}
