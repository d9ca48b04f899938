//! A trace's call as a request that the emulator counts at the call's lengths.

use fastrand::Rng;
use serde_json::json;

use crate::Call;

const CONSONANTS: &[u8; 16] = b"bdfghklmnprstvwz";
const VOWELS: &[u8; 5] = b"aeiou";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

impl Api {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
        }
    }

    /// The length marker, and the emulator's template around one message.
    fn added_tokens(self) -> u32 {
        match self {
            Self::Chat => 6,
            Self::Completions => 1,
        }
    }
}

/// It has no `max_tokens`, which would tell a router the output's length.
pub(super) fn body(api: Api, model: &str, block_tokens: u32, call: &Call) -> String {
    let count = call.input_tokens.saturating_sub(api.added_tokens());
    let mut text = words(&call.block_ids, block_tokens as usize, count as usize);
    text += &format!("[[tokens={}]]", call.output_tokens);
    let body = match api {
        Api::Chat => {
            json!({"model": model, "stream": true, "messages": [{"role": "user", "content": text}]})
        }
        Api::Completions => json!({"model": model, "stream": true, "prompt": text}),
    };
    body.to_string()
}

/// Four bytes a word with its space, about what a token of English takes.
fn words(block_ids: &[u64], block_tokens: usize, count: usize) -> String {
    let block = |&id| {
        let mut rng = Rng::with_seed(id);
        let mut pick = move |letters: &[u8]| char::from(letters[rng.usize(..letters.len())]);
        (0..block_tokens).map(move |_| [pick(CONSONANTS), pick(VOWELS), pick(CONSONANTS), ' '])
    };
    block_ids.iter().flat_map(block).take(count).flatten().collect()
}
