//! Why a request is refused. Each face puts it in its own engine's words.

use crate::model::Refusal;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("no such path")]
    UnknownPath,
    #[error("the body is larger than {0} bytes")]
    BodyTooLarge(usize),
    #[error("the body is not JSON: {0}")]
    MalformedJson(String),
    #[error("{message}")]
    Invalid { param: Option<&'static str>, message: String },
    #[error("{0}")]
    UnknownModel(String),
    #[error("Response with id '{0}' not found.")]
    UnknownResponse(String),
    #[error("the prompt has {tokens} tokens, which leaves no room in a context of {context}")]
    PromptTooLong { tokens: usize, context: u32 },
    /// The same, or a prompt and a limit that do not fit together, in one engine's words.
    #[error("{0}")]
    Overflow(String),
    #[error("the queue is full")]
    QueueFull,
}

impl Fault {
    pub fn invalid(param: &'static str, message: impl Into<String>) -> Self {
        Self::Invalid { param: Some(param), message: message.into() }
    }

    pub fn unreadable(error: impl ToString) -> Self {
        Self::Invalid { param: None, message: error.to_string() }
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::QueueFull => Self::QueueFull,
            Refusal::Empty | Refusal::TooLong => Self::unreadable(refusal),
        }
    }
}
