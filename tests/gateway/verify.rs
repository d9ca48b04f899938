//! `tailwise verify`, on mocks that play a model with one fault each. tests/real has real engines.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

/// The tokens of a whole reply.
const LENGTH: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Kernels,
    Weights,
    Cache,
    Rope,
    LongRope,
    Template,
    NoBos,
    Truncates,
    Overflows,
    Penalty,
    Greedy,
    StopString,
    NeverEnds,
    IgnoresStop,
    OutputCap,
    NoToolParser,
    MakesNoCall,
    IgnoresSchema,
    Reasons,
    ReasonsInContent,
    NoLogprobs,
    RefusesLogprobs,
    RefusesSystem,
    WrongAnswers,
}
use Fault::*;

/// From -1 to 1, and always the same for a key.
fn noise(key: impl Hash) -> f64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish() as f64 / u64::MAX as f64 * 2.0 - 1.0
}

struct Model(&'static [Fault]);

impl Model {
    fn has(&self, fault: Fault) -> bool {
        self.0.contains(&fault)
    }

    /// The five likeliest tokens at position `at` of a reply, best first.
    fn rank(&self, question: &str, prompt_tokens: usize, at: usize) -> Vec<(String, f64)> {
        let attends = prompt_tokens > 2;
        let token = |nth: usize| {
            let steady = noise((question, at, nth));
            let rounding = noise((question, at, nth, prompt_tokens));
            let shift = |fault: &Fault| match fault {
                Kernels => 0.1 * rounding,
                Weights => 2.0 * steady,
                Cache if attends => 0.6 * rounding,
                Rope if attends => 0.6 * steady,
                LongRope if prompt_tokens > 200 => 0.6 * steady,
                _ => 0.0,
            };
            let word = (noise((question, at)).abs() * 1e3) as usize + nth;
            (format!(" e{word}"), -3.0 - 0.5 * nth as f64 + self.0.iter().map(shift).sum::<f64>())
        };
        let mut top: Vec<_> = (0..5).map(token).collect();
        top.sort_by(|a, b| b.1.total_cmp(&a.1));
        top
    }

    fn answer(&self, body: &Value) -> Result<Value, &'static str> {
        let messages = body["messages"].as_array().map_or(&[][..], Vec::as_slice);
        let texts: Vec<_> = messages.iter().map(|it| it["content"].as_str().unwrap()).collect();
        let question = texts.last().copied().or(body["prompt"].as_str()).ok_or("no embeddings")?;
        let wrapping = if self.has(Template) { 6 } else { 3 };
        let words: usize = texts.iter().map(|text| text.split(' ').count() + wrapping).sum();
        let count = words.max(1) + usize::from(!self.has(NoBos));
        if self.has(Overflows) && count > 128 {
            return Err("This model's maximum context length is 128 tokens.");
        } else if self.has(RefusesLogprobs) && !body["logprobs"].is_null() {
            return Err("logprobs are not supported");
        } else if self.has(RefusesSystem) && body["messages"][0]["role"] == "system" {
            return Err("System role not supported");
        }
        let count = if self.has(Truncates) { count.min(128) } else { count };
        let limit = body["max_tokens"].as_u64().unwrap() as usize;
        let limit = if self.has(OutputCap) { limit.min(3) } else { limit };
        let length = match () {
            _ if body["stop"].is_array() && !self.has(IgnoresStop) => 0,
            _ if self.has(StopString) => 5,
            _ if self.has(NeverEnds) => usize::MAX,
            _ => LENGTH,
        };
        let samples = body["temperature"].is_null() && !self.has(Greedy);
        let (mut text, mut steps) = (String::new(), Vec::new());
        for at in 0..length.min(limit) {
            let top = self.rank(question, count, at);
            let strays = (samples && noise((body["seed"].as_u64(), at)) > 0.0)
                || (self.has(Penalty) && at == 4);
            let (token, logprob) = &top[usize::from(strays)];
            text += token;
            let top: Vec<_> = top.iter().map(|(t, p)| json!({"token": t, "logprob": p})).collect();
            steps.push(json!({"token": token, "logprob": logprob, "top_logprobs": top}));
        }
        let has_logprobs = !body["logprobs"].is_null() && !self.has(NoLogprobs);
        let choice = json!({
            "text": text,
            "message": (!texts.is_empty()).then(|| self.message(body, question, &text)),
            "finish_reason": if length > limit { "length" } else { "stop" },
            "logprobs": has_logprobs.then(|| json!({"content": steps})),
        });
        let usage = json!({"prompt_tokens": count, "completion_tokens": steps.len()});
        Ok(json!({"choices": [choice], "usage": usage}))
    }

    fn message(&self, body: &Value, question: &str, text: &str) -> Value {
        let arguments = r#"{"city": "Oslo", "unit": "celsius"}"#;
        let call = json!({"name": "get_weather", "arguments": arguments});
        match () {
            _ if body["tools"].is_array() && self.has(NoToolParser) => {
                json!({"content": call.to_string()})
            }
            _ if body["tools"].is_array() && !self.has(MakesNoCall) => {
                json!({"tool_calls": [{"function": call}]})
            }
            _ if body["response_format"].is_object() && !self.has(IgnoresSchema) => {
                json!({"content": arguments})
            }
            _ if question.starts_with("secret") && !self.has(WrongAnswers) => {
                json!({"content": format!("Paris{text}")})
            }
            _ if text.is_empty() => json!({"content": ""}),
            _ if self.has(Reasons) => json!({"reasoning_content": text}),
            _ if self.has(ReasonsInContent) => json!({"content": format!("<think>{text}")}),
            _ => json!({"content": text}),
        }
    }
}

fn server(name: &'static str, faults: &'static [Fault]) -> Mock {
    let mock = Mock::new(name, Face::Generic);
    mock.answer(move |call| match Model(faults).answer(&call.seen.json()) {
        Ok(reply) => call.reply(200, &reply.to_string()),
        Err(message) => call.reply(400, &json!({"error": {"message": message}}).to_string()),
    });
    mock
}

fn command(mocks: &[&Mock]) -> String {
    let urls = mocks.iter().map(|mock| format!(" --url {}={}", mock.name, mock.url()));
    format!("verify{}", urls.collect::<String>())
}

#[track_caller]
fn report(sandbox: &Sandbox, command: &str, code: i32) -> Value {
    let output = sandbox.run(&format!("{command} --format json"), code);
    serde_json::Deserializer::from_str(&output).into_iter().next().unwrap().unwrap()
}

/// The second server's part of the report.
#[track_caller]
fn compare(reference: &'static [Fault], other: &'static [Fault], code: i32) -> Value {
    let (a, b) = (server("a", reference), server("b", other));
    report(&Sandbox::new(), &command(&[&a, &b]), code)["pools"][0]["servers"][1].take()
}

fn causes(server: &Value) -> Vec<&str> {
    let differences = server["differences"].as_array().unwrap();
    differences.iter().map(|difference| difference["cause"].as_str().unwrap()).collect()
}

#[test]
fn other_kernels_pass_with_their_gap_shown_unless_the_tolerance_is_tighter() {
    let (a, b) = (server("a", &[]), server("b", &[Kernels]));
    let (sandbox, command) = (Sandbox::new(), command(&[&a, &b]));
    let text = sandbox.run(&command, 0);
    let gaps = text.split_once("tolerance 0.15").unwrap().1;
    let row = gaps.lines().find_map(|line| line.strip_prefix("b ")).unwrap();
    let gap: f64 = row.split_whitespace().next().unwrap().parse().unwrap();
    assert!((0.04..0.06).contains(&gap), "{text}");
    sandbox.run(&format!("{command} --tolerance 0.01"), 3);
}

#[test]
fn each_fault_is_given_its_own_cause_and_no_other() {
    let cases: [(&[Fault], &[&str]); 20] = [
        (&[Weights], &["weights"]),
        (&[Cache], &["kv_cache"]),
        (&[Rope], &["position"]),
        (&[LongRope], &["position"]),
        (&[Template], &["template"]),
        (&[NoBos], &["template"]),
        (&[RefusesSystem], &["template"]),
        (&[Template, Weights], &["weights", "template"]),
        (&[Truncates], &["context"]),
        (&[Overflows], &["context"]),
        (&[Penalty], &["sampling"]),
        (&[Greedy], &["sampling"]),
        (&[StopString], &["stop"]),
        (&[NeverEnds], &["stop"]),
        (&[IgnoresStop], &["stop"]),
        (&[OutputCap], &["stop"]),
        (&[NoToolParser], &["tool_parser"]),
        (&[MakesNoCall], &["tool_parser"]),
        (&[Weights, MakesNoCall], &["weights"]),
        (&[IgnoresSchema], &["structured_output"]),
    ];
    for (faults, expected) in cases {
        let server = compare(&[], faults, 3);
        assert_eq!(causes(&server), expected, "{server:#}");
        assert!(server["gap"]["overall"].is_number(), "{server:#}");
        assert_has(server["differences"][0]["fix"].as_str().unwrap(), "On b, ");
        assert_eq!(server.to_string().contains("off by one"), faults == [NoBos]);
    }
    assert_eq!(causes(&compare(&[Reasons], &[ReasonsInContent], 3)), ["reasoning_parser"]);
}

#[test]
fn one_passing_failure_is_no_difference() {
    let (a, b, has_failed) =
        (server("a", &[]), Mock::new("b", Face::Generic), AtomicBool::new(false));
    b.answer(move |call| {
        let body = call.seen.json();
        if body.to_string().contains("On day 1") && !has_failed.swap(true, Ordering::Relaxed) {
            call.reply(502, "Bad Gateway");
        } else {
            call.reply(200, &Model(&[]).answer(&body).unwrap().to_string());
        }
    });
    Sandbox::new().run(&command(&[&a, &b]), 0);
}

#[test]
fn a_fault_of_the_reference_is_laid_at_its_door() {
    let server_b = compare(&[Penalty], &[], 3);
    assert_has(server_b["differences"][0]["fix"].as_str().unwrap(), "On a, ");
    let (a, b, c) = (server("a", &[Weights]), server("b", &[]), server("c", &[Kernels]));
    assert_has(&Sandbox::new().run(&command(&[&a, &b, &c]), 3), "others agree with each other");
}

#[test]
fn without_logprobs_it_compares_text_and_says_so() {
    for lack in [&[NoLogprobs], &[RefusesLogprobs]] {
        let server = compare(&[], lack, 0);
        assert_has(&server["notes"].to_string(), "no log-probabilities from b");
        assert!(server["gap"]["overall"].is_null());
    }
    assert_eq!(causes(&compare(&[], &[NoLogprobs, Weights], 3)), ["weights"]);
    assert_eq!(causes(&compare(&[NoLogprobs], &[NoLogprobs, Weights], 3)), ["weights"]);
    assert_eq!(causes(&compare(&[], &[NoLogprobs, Penalty], 3)), ["unknown"]);
}

#[test]
fn a_server_that_cannot_be_compared_is_never_the_same() {
    let (good, down) = (server("good", &[]), Mock::closed("down", Face::Generic));
    let [parrot, twin, broken, silent, locked] =
        Mock::fleet(["parrot", "twin", "broken", "silent", "locked"]);
    broken.answer(|call| call.reply(200, "<html>"));
    silent.answer(|call| _ = call.is_dropped_by_gateway());
    locked.answer(|call| call.reply(401, r#"{"error": {"message": "bad key sk-secret"}}"#));
    for (mocks, flags, reason) in [
        ([&good, &down], "", "cannot connect"),
        ([&down, &good], "", "the reference failed"),
        ([&good, &broken], "", "not a completion"),
        ([&silent, &down], " --timeout 50ms", "raise --timeout"),
        ([&good, &locked], "", "the key is missing or wrong"),
        ([&parrot, &twin], "", "the same reply"),
    ] {
        let report = report(&Sandbox::new(), &(command(&mocks) + flags), 1);
        assert_eq!(report["pools"][0]["servers"][1]["verdict"], "not_compared", "{report:#}");
        assert_has(&report.to_string(), reason);
        assert!(!report.to_string().contains("sk-secret"));
    }
    Sandbox::new().run(&command(&[&good]), 2);
}

#[test]
fn expected_answers_are_marked_and_no_prompt_is_printed() {
    let (a, b) = (server("a", &[]), server("b", &[WrongAnswers]));
    let sandbox = Sandbox::new();
    let line = |n| format!("{}\r\n", json!({"prompt": format!("secret {n}"), "expected": "paris"}));
    sandbox.write("p.jsonl", &format!("\u{feff}{}", (0..7).map(line).collect::<String>()));
    let text = sandbox.run(&(command(&[&a, &b]) + " --prompts p.jsonl --max-prompts 6"), 3);
    for part in ["first 6 of 7", "6 of 6", "0 of 6", "b differs: expected answers"] {
        assert_has(&text, part);
    }
    assert!(!text.contains("secret") && !text.contains("Paris"), "{text}");
}

#[test]
fn a_config_gives_pools_keys_names_and_defaults_and_hosted_backends_are_not_paid_unasked() {
    let (a, b, paid) = (server("a", &[]), server("b", &[Greedy]), server("paid", &[]));
    let (c, d) = (server("c", &[]), server("d", &[Cache]));
    let sandbox = Sandbox::new().env("KEY", "sk-b");
    let [url_a, url_b, url_c, url_d, url_paid] = [&a, &b, &c, &d, &paid].map(Mock::url);
    let config = format!(
        "discover_models = false\n[backends]\na.url = '{url_a}'\nb = {{ url = '{url_b}', api_key = 'env:KEY' }}\n\
         c.url = '{url_c}'\nd.url = '{url_d}'\npaid = {{ url = '{url_paid}', engine = 'hosted' }}\n\
         [models.one]\nbackends = {{ a = '{MODEL}', b = 'own', paid = 'big' }}\n\
         defaults = {{ temperature = 0 }}\n\
         [models.two]\nbackends = {{ c = '{MODEL}', d = '{MODEL}' }}\n"
    );
    sandbox.write("t.toml", &config);
    let verdicts = |flags: &str, code| {
        let report = report(&sandbox, &format!("verify --config t.toml {flags}"), code);
        let pools = report["pools"].as_array().unwrap().iter();
        let servers = pools.flat_map(|pool| pool["servers"].as_array().unwrap());
        let verdict = |it: &Value| format!("{}={}", it["name"], it["verdict"]).replace('"', "");
        servers.map(verdict).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(verdicts("", 3), "a=reference b=same paid=skipped c=reference d=differs");
    assert!(paid.posts().is_empty());
    let sent = &b.posts()[0];
    assert_eq!(sent.json()["model"], "own");
    assert_eq!(sent.head.header("authorization"), Some("Bearer sk-b"));
    assert_eq!(verdicts("--model one --hosted --reference b", 0), "b=reference a=same paid=same");
    drop(a);
    assert_has(&verdicts("--model one --reference b", 1), "a=not_compared");
}

#[test]
fn a_url_that_is_a_hosted_api_is_sent_nothing_unasked() {
    let (a, paid) = (server("a", &[]), server("paid", &[]));
    paid.page("/v1/models", 200, json!({"data": [{"id": "big", "pricing": {}}]}));
    assert_has(&Sandbox::new().run(&command(&[&a, &paid]), 1), "add --hosted");
    assert!(paid.posts().is_empty());
}
