#![allow(clippy::unwrap_used)]

use serde_json::{Value, json};
use tailwise_core::Endpoint;
use tailwise_prompt::{Calibration, Prompt, Tokenizer};
use tailwise_protocol::RequestView;

/// Knows "ab" and " ab", lacks most bytes, and asks for truncation at 8 tokens.
fn tiny() -> Tokenizer {
    Tokenizer::load(
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/tiny-tokenizer.json").as_ref(),
    )
    .unwrap()
}

fn measure(endpoint: Endpoint, body: &str, tokenizer: Option<&Tokenizer>) -> Prompt {
    Prompt::measure(&RequestView::scan(endpoint, body.as_bytes()).unwrap(), tokenizer)
}

fn chat(messages: &[(&str, &str)], tokenizer: Option<&Tokenizer>) -> Prompt {
    let messages: Vec<Value> =
        messages.iter().map(|(role, text)| json!({"role": role, "content": text})).collect();
    measure(Endpoint::Chat, &json!({"model": "m", "messages": messages}).to_string(), tokenizer)
}

fn hashes(prompt: &Prompt) -> Vec<u64> {
    prompt.blocks.iter().map(|block| block.hash).collect()
}

#[test]
fn spacing_escapes_and_key_order_do_not_change_a_prompt() {
    let plain =
        r#"{"model":"m","tools":[{"d":"é/"}],"messages":[{"role":"user","content":"é\n😀/"}]}"#;
    let ornate = r#"{ "messages" : [ {"content": [{"type": "text", "text": "\u00e9\u000a\ud83d\ude00\/"}],
        "r\u006fle": "user"} ], "temperature": 1, "tools": [ { "d" : "\u00E9\/" } ], "model": "m" }"#;
    assert_eq!(measure(Endpoint::Chat, plain, None), measure(Endpoint::Chat, ornate, None));
}

#[test]
fn a_later_turn_extends_the_chain() {
    let system = "rule ".repeat(1000);
    let first = chat(&[("system", &system), ("user", "hi")], None);
    let turns = [("system", &*system), ("user", "hi"), ("assistant", "yes"), ("user", "more")];
    let second = chat(&turns, None);
    assert!(hashes(&second).starts_with(&hashes(&first)));
    assert_eq!((first.opening, first.preamble_blocks), (second.opening, 20));
    assert_eq!(first.replay_hashes[..2], second.replay_hashes[..2]);
    assert_eq!(second.blocks.last().unwrap().end, 1.0);

    let other = chat(&[("system", &system), ("user", "ho")], None);
    assert_eq!(hashes(&other)[..20], hashes(&first)[..20]);
    assert_ne!(other.opening, first.opening);
}

#[test]
fn a_salt_a_role_or_an_earlier_byte_changes_all_that_follows() {
    let text = "word ".repeat(200);
    let body = |salt: Value, role: &str, lead: &str| {
        let messages = json!([{"role": role, "content": format!("{lead}{text}")}]);
        let body = json!({"model": "m", "messages": messages, "cache_salt": salt});
        hashes(&measure(Endpoint::Chat, &body.to_string(), None))
    };
    let base = body(json!("a"), "user", "x");
    for other in [
        body(json!("b"), "user", "x"),
        body(Value::Null, "user", "x"),
        body(json!("a"), "system", "x"),
        body(json!("a"), "user", "y"),
    ] {
        assert!(other.iter().all(|hash| !base.contains(hash)));
    }
}

#[test]
fn an_image_costs_the_same_whatever_its_bytes() {
    let with_image = |data: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": data}}]);
        let body = json!({"model": "m", "messages": [{"role": "user", "content": content}]});
        measure(Endpoint::Chat, &body.to_string(), None)
    };
    let (small, large) = (with_image("AA"), with_image(&"A".repeat(1 << 20)));
    let count = Calibration::default().count(&large);
    assert_eq!(Calibration::default().count(&small), count);
    assert!((500..1000).contains(&count.tokens));
    assert_ne!(hashes(&small), hashes(&large));
}

#[test]
fn token_ids_are_counted_exactly_and_batches_by_their_longest() {
    let body = json!({"model": "m", "prompt": [vec![7; 299], vec![8; 99]]}).to_string();
    let prompt = measure(Endpoint::Completions, &body, None);
    assert_eq!(Calibration::default().count(&prompt).tokens, 398);
    assert_eq!((prompt.inputs, prompt.longest_input, prompt.blocks.len()), (2, 0.75, 7));
}

#[test]
fn a_vocabulary_that_lacks_bytes_counts_all_of_a_text() {
    let tokenizer = tiny();
    assert_eq!(tokenizer.count("ab ab é\u{4}"), Some(6));
    assert_eq!(tokenizer.count(&" ab".repeat(10_000)), Some(10_000));
    assert_eq!(tokenizer.count(&"語".repeat(10_000)), Some(30_000));
}

#[test]
fn history_is_tokenized_once() {
    let tokenizer = tiny();
    let history: String = (0..20_000).map(|n| format!(" {n}")).collect();
    chat(&[("user", &history)], Some(&tokenizer));
    assert_eq!(tokenizer.tokenized_bytes(), history.len() as u64);
    chat(&[("user", &history), ("assistant", "new")], Some(&tokenizer));
    assert_eq!(tokenizer.tokenized_bytes(), history.len() as u64 + 3);
    chat(&[("user", &format!("{history} more"))], Some(&tokenizer));
    assert!(tokenizer.tokenized_bytes() < history.len() as u64 + 4200);
}

#[test]
fn a_file_that_is_no_tokenizer_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let error = |path| Tokenizer::load(path).err().unwrap().to_string();
    assert!(error(folder.path()).contains("tokenizer.json"));
    for text in
        ["{}", "[]", "3", "{\"model\":", r#"{"pre_tokenizer":"ByteLevel","model":{"vocab":{}}}"#]
    {
        std::fs::write(folder.path().join("tokenizer.json"), text).unwrap();
        assert!(error(folder.path()).contains("not a usable tokenizer.json"), "{text}");
    }
}

/// The worst relative error over 50 prompts, after 50 to learn from. The engine is [`tiny`] under
/// a template with a default system prompt, and now and then reports nonsense.
fn error_after_learning(seed: u64, own_tokenizer: bool) -> f64 {
    let (mut rng, engine) = (fastrand::Rng::with_seed(seed), tiny());
    let mut calibration = Calibration::default();
    let mut worst = 0f64;
    for round in 0..100 {
        let words = ["ab", "ab", "cab", "2024", "é", "Ab,"];
        let mut text = || {
            let length = 2 << rng.usize(5..9);
            (0..length).map(|_| *rng.choice(&words).unwrap()).collect::<Vec<_>>().join(" ")
        };
        let texts: Vec<String> = (0..1 + round % 4).map(|_| text()).collect();
        let first_role = if round % 3 == 0 { "system" } else { "user" };
        let roles = [first_role, "assistant", "user", "assistant"];
        let messages: Vec<_> = roles.into_iter().zip(texts.iter().map(String::as_str)).collect();
        let content: usize = texts.iter().map(|text| engine.count(text).unwrap()).sum();
        let actual = (content + 7 * texts.len() + if first_role == "user" { 25 } else { 4 }) as u32;

        let prompt = chat(&messages, own_tokenizer.then_some(&engine));
        if round >= 50 {
            let counted = calibration.count(&prompt).tokens;
            worst = worst.max(f64::from(counted.abs_diff(actual)) / f64::from(actual));
        }
        calibration.learn(&prompt, if round % 40 == 39 { actual / 5 } else { actual });
    }
    worst
}

#[test]
fn fifty_requests_teach_the_template_and_the_estimate() {
    for seed in 0..4 {
        let (tokenized, estimated) =
            (error_after_learning(seed, true), error_after_learning(seed, false));
        assert!(tokenized < 0.05 && estimated < 0.15, "seed {seed}: {tokenized} {estimated}");
    }
}

#[test]
fn learning_one_script_leaves_the_margin_of_another_wide_enough() {
    let mut calibration = Calibration::default();
    for length in 100..150 {
        calibration.learn(&chat(&[("user", &"語".repeat(length))], None), length as u32 + 8);
    }
    for unseen in ["ภ", "한", "🦀", "ש"] {
        let text = unseen.repeat(1000);
        let count = calibration.count(&chat(&[("user", &text)], None));
        assert!((count.tokens + count.margin) as usize >= text.len(), "{unseen}: {count:?}");
    }
}
