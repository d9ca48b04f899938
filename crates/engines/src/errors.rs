//! What an engine's error means. These wordings are read from any backend, since a proxy may hide
//! which engine it is.

use tailwise_core::{Endpoint, EngineKind};
use tailwise_protocol::EngineError;

/// Whose fault an engine's error is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// Any backend would refuse it.
    Request,
    /// This backend will not take it, and another may.
    Mismatch,
    NoEndpoint,
    NoTools,
    NoMedia,
    /// It lacks the data-parallel rank that the request named.
    NoRank,
    Overflow(Overflow),
    /// The model wrote something that the engine could not parse.
    Output,
    Busy,
    /// The backend's key is wrong, or its account has no credit.
    Account,
    Backend,
}

/// A request that does not fit, with the figures that the engine gave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overflow {
    pub context: Option<u32>,
    pub prompt: Option<u32>,
    pub most_output: Option<u32>,
    /// A lower output limit might fit.
    pub counts_output: bool,
}

const PROMPT_TOO_LONG: [&str; 15] = [
    "exceeds the maximum number of tokens allowed",
    "maximum prompt length is",
    "must be smaller than the model context length",
    "even without any output tokens",
    "maximum model length of",
    "exceeds the available context size",
    "is longer than the model's context length",
    "exceeds the maximum allowed length",
    "input length exceeds the context length",
    "`inputs` must have less than",
    "should not exceed max_num_tokens",
    "context length of only",
    "prompt is too long",
    "exceeds the context window",
    "your messages resulted in",
];
const OUTPUT_TOO_LONG: [&str; 8] = [
    "valid range of max_tokens",
    "tokens` must be less than or equal to",
    "maximum context length",
    "cannot be greater than max_model_len",
    "tokens is too large",
    "`max_new_tokens` must be <=",
    "exceed context limit",
    "maximum allowed number of output tokens",
];
const NO_TOOLS: [&str; 5] = [
    "--tool-call-parser",
    "tool choice requires",
    "tool parsing is disabled",
    "does not support tools",
    "requires --jinja",
];
const NO_MEDIA: [&str; 6] = [
    "only supports text input",
    "is not a multimodal model",
    "input is not supported",
    "does not support vision",
    "does not support image",
    "missing data required for image input",
];
/// Messages about limits that only some requests hit. The backend still gets other requests of the
/// same kind.
const MISMATCH: [&str; 7] = [
    "thinking is not supported",
    "input item type",
    "cannot determine type of 'item'",
    "may be provided in one prompt",
    "does not support thinking",
    "increase the physical batch size",
    "model is not loaded",
];
const BAD_OUTPUT: [&str; 4] = [
    "failed to parse input at pos",
    "failed to parse tool call arguments",
    "the model produced output that does not match",
    "error parsing tool call",
];
/// llama.cpp answers 500 to much that is the request's fault.
const BAD_REQUEST: [&str; 4] =
    ["[json.exception", "jinja exception", "failed to parse tools", "failed to parse messages"];

pub fn blame(engine: EngineKind, endpoint: Endpoint, status: u16, error: &EngineError) -> Blame {
    if let Some(blame) = (crate::quirks(engine).blame)(status, &error.message) {
        return blame;
    }
    let message = &error.message.to_ascii_lowercase();
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    match status {
        401..=403 | 407 => Blame::Account,
        429 | 503 | 529 => Blame::Busy,
        405 | 501 => Blame::NoEndpoint,
        404 if is_about_the_route(endpoint, message) => Blame::NoEndpoint,
        404 => Blame::Mismatch,
        // LM Studio says so with a 200.
        _ if message.starts_with("unexpected endpoint or method") => Blame::NoEndpoint,
        // Pydantic's errors quote the request, whose text must not be matched as the engine's own.
        400 | 422 if has(&["'input': ", "\"input\":"]) => Blame::Request,
        _ if has(&NO_TOOLS) => Blame::NoTools,
        _ if has(&NO_MEDIA) => Blame::NoMedia,
        _ if has(&MISMATCH) => Blame::Mismatch,
        _ if has(&["_rank"]) && has(&["out of range [0, "]) => Blame::NoRank,
        500.. if has(&BAD_OUTPUT) => Blame::Output,
        _ if has(&PROMPT_TOO_LONG) => Blame::Overflow(figures(message, false)),
        _ if has(&OUTPUT_TOO_LONG) => Blame::Overflow(figures(message, true)),
        _ if error.is_overflow => Blame::Overflow(figures(message, true)),
        500 if has(&BAD_REQUEST) => Blame::Request,
        408 => Blame::Backend,
        400..500 => Blame::Request,
        _ => Blame::Backend,
    }
}

/// Whether a 404 means that the route is missing. One for an unknown model, file or response names
/// that thing instead.
fn is_about_the_route(endpoint: Endpoint, message: &str) -> bool {
    matches!(message, "" | "{}" | "not found" | "file not found" | "404 page not found")
        || message.starts_with('<')
        || [endpoint.path(), "does not support"].iter().any(|phrase| message.contains(phrase))
}

fn figures(message: &str, counts_output: bool) -> Overflow {
    let after = |phrases: &[&str]| {
        phrases
            .iter()
            .find_map(|phrase| digits(message.split_once(phrase)?.1.split(is_no_digit).next()?))
    };
    let before = |phrases: &[&str]| {
        phrases
            .iter()
            .find_map(|phrase| digits(message.split_once(phrase)?.0.rsplit(is_no_digit).next()?))
    };
    let context = after(&[
        "context length is ",
        "context length of ",
        "context length of only ",
        "context length (",
        "context size (",
        "allowed length (",
        "model length of ",
        "max_model_len=",
        "max_total_tokens=",
        "+ `max_new_tokens` must be <= ",
        "must have less than ",
        "prompt length is ",
        "tokens allowed (",
        " > ",
    ]);
    let prompt = after(&[
        "prompt contains ",
        "request has ",
        "request (",
        "input (",
        "input length (",
        "given: ",
    ])
    .or_else(|| after(&["too long: ", "context limit: ", "resulted in "]))
    .or_else(|| before(&[" tokens from the input", " in the messages", " in your prompt"]));
    let most_output = after(&["supports at most ", "max_tokens is [1, ", "or equal to `"]).or(
        context.filter(|_| {
            message.contains("greater than max_model_len") || message.contains("output tokens for")
        }),
    );
    // vLLM stops reading a very long prompt, and then gives its length in characters.
    let prompt = prompt.filter(|_| !message.contains(" characters"));
    Overflow { context, prompt, most_output, counts_output }
}

fn is_no_digit(character: char) -> bool {
    !character.is_ascii_digit()
}

fn digits(text: &str) -> Option<u32> {
    text.parse().ok().filter(|number| *number > 0)
}
