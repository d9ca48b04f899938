//! From a request's bytes to a [`Call`].

mod backpressure;
mod body;
mod buffers;
mod call;
mod continuation;
mod decompress;
mod headers;
mod id;
mod parse;
mod shares;
mod translation;

pub(crate) use backpressure::Backpressure;
pub(crate) use body::discard_body;
pub(crate) use buffers::Charge;
pub(crate) use call::Call;
pub(crate) use headers::{end_to_end, priority};
pub(crate) use id::RequestId;
pub(crate) use parse::{ParseError, Parser};
pub(crate) use shares::Share;
pub(crate) use translation::{AsChat, NotTranslated};
