//! With the memo, a request is read exactly as it is without.

#![allow(clippy::unwrap_used)]

use fastrand::Rng;
use serde_json::{Value, json};
use tailwise_core::Endpoint;
use tailwise_prompt::{Memo, Prompt, Tokenizer};
use tailwise_protocol::{ApiError, MIN_RUN_BYTES, RequestView};

fn text(rng: &mut Rng) -> String {
    let words = ["ab ", "cab", "\"", "\\", "\n", "é語🦀", "}]", "[{", "\u{1}", "2024 "];
    let most = rng.choice([4, 60, 600]).unwrap();
    let phrase: String = (0..8).map(|_| rng.choice(words).unwrap()).collect();
    phrase.repeat(rng.usize(..most))
}

fn message(rng: &mut Rng) -> Value {
    let (role, text) = (rng.choice(["system", "user", "assistant"]).unwrap(), text(rng));
    match rng.u8(..9) {
        0 => json!({"role": role, "content": [{"type": "image", "source": {"data": text}}]}),
        1 => json!({"role": role, "content": [{"type": "tool_result", "content": text}]}),
        2 => json!({"role": role, "tool_calls": [{"function": {"arguments": {"a": [[text]]}}}]}),
        3 => json!({"type": "function_call", "name": "f", "arguments": text}),
        4 => json!({"role": role, "reasoning": text, "content": "so"}),
        5 => json!(rng.u32(..1000)),
        _ => json!({"role": role, "content": text}),
    }
}

/// The next request of a client that mostly adds messages, and now and then changes its past.
fn go_on(body: &mut Value, key: &str, rng: &mut Rng) {
    let messages = body[key].as_array_mut().unwrap();
    let any = rng.usize(..messages.len().max(1));
    match rng.u8(..14) {
        0 => messages.truncate(any),
        1 if any < messages.len() => messages[any] = message(rng),
        2 => messages.insert(0, message(rng)),
        3 => body["tools"] = json!([{"name": text(rng)}, {"name": "f".repeat(MIN_RUN_BYTES)}]),
        4 => body["cache_salt"] = json!(rng.u8(..2)),
        5 => body["system"] = json!(text(rng)),
        6 => body["previous_response_id"] = json!(rng.choice(["", "resp_1"])),
        _ => messages.extend([message(rng), message(rng)]),
    }
}

/// All that the gateway takes from the list of messages, or its refusal.
fn findings(
    view: Result<RequestView<'_>, ApiError>,
    measure: impl FnOnce(&RequestView<'_>) -> Prompt,
) -> Result<(Prompt, [Option<u32>; 2], String), String> {
    let view = view.map_err(|error| error.message.to_string())?;
    let depth = (0..).find(|limit| !view.is_deeper_than(*limit));
    let messages = (0..).find(|limit| !view.has_more_messages_than(*limit));
    Ok((measure(&view), [depth, messages], format!("{:?}", view.rewrite)))
}

#[test]
fn a_conversation_is_read_as_if_nothing_were_remembered() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/tiny-tokenizer.json");
    let (tokenizer, memo) = (Tokenizer::load(path.as_ref()).unwrap(), Memo::default());
    let (mut rng, memo) = (Rng::with_seed(24), memo.of(1));
    let (mut refused, mut longest) = (0, 0);
    for (endpoint, key) in [
        (Endpoint::Chat, "messages"),
        (Endpoint::Messages, "messages"),
        (Endpoint::Responses, "input"),
    ] {
        let mut body = json!({"model": "m", key: []});
        for _ in 0..32 {
            go_on(&mut body, key, &mut rng);
            let sent = serde_json::to_vec(&body).unwrap();
            let mut damaged = sent.clone();
            match rng.usize(..sent.len()) {
                at if rng.bool() => damaged[at] = *rng.choice(b"\"\\\n]x").unwrap(),
                at => damaged.truncate(at),
            }
            for body in [&sent, &damaged] {
                let tokenizer = (rng.u8(..4) == 0).then_some(&tokenizer);
                let whole = RequestView::scan(endpoint, body);
                let whole = findings(whole, |view| Prompt::measure(view, tokenizer));
                let past = findings(memo.scan(endpoint, body), |it| memo.measure(it, tokenizer));
                assert_eq!(past, whole);
                refused += usize::from(whole.is_err());
            }
            longest = longest.max(sent.len());
        }
    }
    assert!((20..96).contains(&refused) && longest > 6 * MIN_RUN_BYTES, "{refused} {longest}");
}

#[test]
fn a_stretch_is_counted_anew_if_only_the_counts_before_it_have_changed() {
    let memo = Memo::default();
    for reasoning in [1, 4000] {
        let first =
            json!({"reasoning": "x".repeat(reasoning), "content": "a".repeat(MIN_RUN_BYTES)});
        let second = json!({"content": "b".repeat(MIN_RUN_BYTES)});
        let body = json!({"model": "m", "messages": [first, second]}).to_string();
        let view = memo.of(1).scan(Endpoint::Chat, body.as_bytes()).unwrap();
        assert_eq!(memo.of(1).measure(&view, None), Prompt::measure(&view, None));
    }
}
