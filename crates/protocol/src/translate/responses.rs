//! OpenAI's Responses.

mod reply;
mod request;

pub(super) use request::read;
