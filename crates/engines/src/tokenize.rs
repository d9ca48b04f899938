//! An engine's own count of the tokens in a text.

use serde_json::json;
use tailwise_core::EngineKind;

use crate::Fetch;

/// Without the tokens that open a prompt. `None` if the engine cannot tell, or does not in time.
pub async fn count_tokens(
    server: &impl Fetch,
    engine: EngineKind,
    model: &str,
    text: &str,
) -> Option<u32> {
    let request = match engine {
        EngineKind::LlamaCpp => json!({"model": model, "content": text, "add_special": false}),
        EngineKind::Vllm | EngineKind::Sglang => {
            json!({"model": model, "prompt": text, "add_special_tokens": false})
        }
        _ => return None,
    };
    let page = server.fetch("/tokenize", Some(request.to_string().into())).await.ok()?;
    let count = page.json()["tokens"].as_array()?.len();
    // A token is at least a byte, and some tokenizers put a space first.
    (1..=text.len() + 1).contains(&count).then_some(count as u32)
}
