//! Anthropic's Messages.

mod reply;
mod request;

pub(super) use request::read;
