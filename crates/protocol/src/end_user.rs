//! The end user that a request's body names.

use std::borrow::Cow;

use crate::RequestView;
use crate::json::Json;

impl<'a> RequestView<'a> {
    /// OpenAI's `user` or its successor, or else Anthropic's `metadata.user_id`.
    pub fn end_user(&self) -> Option<Cow<'a, str>> {
        self.text("user").or_else(|| self.text("safety_identifier")).or_else(|| {
            let id = self.stated("metadata")?.get("user_id")?.text()?;
            Some(without_session(&id).map_or(id, Cow::Owned))
        })
    }
}

/// Claude Code puts its session in the id, which would make each session a user. It writes a JSON
/// object there, and its older releases `user_DEVICE_account_ACCOUNT_session_SESSION`.
fn without_session(id: &str) -> Option<String> {
    match Json::object(id.as_bytes()) {
        Some(parts) => parts.get("device_id")?.text().map(Cow::into_owned),
        None => Some(id.strip_prefix("user_")?.split_once("_account_")?.0.into()),
    }
}
