#![allow(clippy::unwrap_used)]

use serde_json::{Value, json};
use tailwise_core::Endpoint;
use tailwise_prompt::{Calibration, Prompt, Tokenizer};
use tailwise_protocol::RequestView;

/// The worst relative error over 50 short chats, after 50 to learn from. One chat in five offers
/// tools, for which the engine's template adds `tool_cost` of their JSON's tokens.
fn error_after_learning(seed: u64, tool_cost: fn(usize) -> usize) -> f64 {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/tiny-tokenizer.json");
    let tokenizer = Tokenizer::load(file.as_ref()).unwrap();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut calibration = Calibration::default();
    let mut worst = 0f64;
    for round in 0..100 {
        let (words, turns) = (rng.usize(20..100), rng.usize(1..4));
        let message = json!({"role": "user", "content": " ab".repeat(words)});
        let mut body = json!({"model": "m", "messages": vec![message; turns]});
        let mut actual = turns * (words + 5) + 24;
        if (round + seed).is_multiple_of(5) {
            let tools = Value::from(vec![json!({"name": "c".repeat(60)}); rng.usize(1..4)]);
            actual += tool_cost(tokenizer.count(&tools.to_string()).unwrap());
            body["tools"] = tools;
        }
        let body = body.to_string();
        let view = RequestView::scan(Endpoint::Chat, body.as_bytes()).unwrap();
        let prompt = Prompt::measure(&view, Some(&tokenizer));
        if round >= 50 {
            let counted = f64::from(calibration.count(&prompt).tokens);
            worst = worst.max((counted / actual as f64 - 1.0).abs());
        }
        calibration.learn(&prompt, actual as u32);
    }
    worst
}

#[test]
fn occasional_tools_are_learnt_whatever_the_template_does_with_them() {
    let dropped: fn(usize) -> usize = |_| 0;
    let templates = [dropped, |json| json + 80, |json| json / 2 + 10, |json| 2 * json + 400];
    for (index, template) in templates.into_iter().enumerate() {
        let errors: Vec<f64> = (0..5).map(|seed| error_after_learning(seed, template)).collect();
        assert!(errors.iter().all(|error| *error < 0.05), "template {index}: {errors:.3?}");
    }
}
