//! A trace's call as a request that the emulator counts at the call's lengths.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::Call;

/// Each is one token to a real tokenizer too, and has the four bytes of a typical token of English.
const WORDS: &str = "act add age air all and any arm art ask bad bag bed big bit box boy bus buy \
    can car cat cup cut day dog dry ear eat egg end eye far few fit fly for fun gas get hot how \
    ice job key law leg let low map mix new now off oil old one out own pay put red run sea ";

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
pub(super) fn body(api: Api, model: &str, block_tokens: u32, call: &Call) -> Value {
    let count = call.input_tokens.saturating_sub(api.added_tokens());
    let mut text = words(&call.block_ids, block_tokens as usize, count as usize);
    text += &format!("[[tokens={}]]", call.output_tokens);
    match api {
        Api::Chat => {
            json!({"model": model, "stream": true, "messages": [{"role": "user", "content": text}]})
        }
        Api::Completions => json!({"model": model, "stream": true, "prompt": text}),
    }
}

fn words(block_ids: &[u64], block_tokens: usize, count: usize) -> String {
    let words: &Vec<_> = &WORDS.split_inclusive(' ').collect();
    let block = |&id| {
        let mut rng = Rng::with_seed(id);
        (0..block_tokens).map(move |_| words[rng.usize(..words.len())])
    };
    block_ids.iter().flat_map(block).take(count).collect()
}
