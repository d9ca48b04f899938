#![allow(clippy::unwrap_used)]

use std::time::Duration;

use bytes::Bytes;
use tailwise_core::{Endpoint, FinishReason, Moment};
use tailwise_protocol::{StreamEnd, StreamObserver, StreamOptions, Usage, WholeReply};

fn capture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../tests/captures/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

fn observer(endpoint: Endpoint, keep_usage: bool) -> StreamObserver {
    let options = StreamOptions {
        endpoint,
        public_model: "pub",
        keep_usage,
        choices: 1,
        cut_count: None,
        max_event_bytes: 4096,
    };
    StreamObserver::new(&options)
}

/// Feeds each piece a millisecond after the last.
fn watch(pieces: &[&[u8]], keep_usage: bool) -> (String, StreamObserver) {
    watch_on(Endpoint::Chat, pieces, keep_usage)
}

fn watch_on(endpoint: Endpoint, pieces: &[&[u8]], keep_usage: bool) -> (String, StreamObserver) {
    let mut observer = observer(endpoint, keep_usage);
    let mut now = Moment::ORIGIN;
    let mut out = Vec::new();
    for piece in pieces {
        now = now + Duration::from_millis(1);
        out.extend(observer.feed(now, Bytes::copy_from_slice(piece)));
    }
    out.extend(observer.close(now));
    (String::from_utf8(out).unwrap(), observer)
}

fn usage(prompt: u32, cached: Option<u32>, output: u32) -> Usage {
    Usage { prompt: Some(prompt), cached, output: Some(output) }
}

#[test]
fn real_streams_read_the_same_at_every_split() {
    for (name, chunks, expected) in [
        ("llamacpp/chat.sse", 3, usage(33, Some(32), 3)),
        ("llamacpp/completions.sse", 3, usage(5, Some(4), 3)),
        ("ollama/chat.sse", 3, usage(12, None, 3)),
        ("ollama/completions.sse", 3, usage(14, None, 3)),
        ("ollama/tool-call.sse", 1, usage(201, None, 30)),
        ("vllm/chat.sse", 3, usage(33, None, 3)),
        ("vllm/completions.sse", 3, usage(5, None, 3)),
        ("vllm-rust/chat.sse", 3, usage(33, None, 3)),
    ] {
        for text in [capture(name), capture(name).replace('\n', "\r\n")] {
            let renamed =
                text.replace("\"smollm2-tools\"", "\"pub\"").replace("\"smollm2\"", "\"pub\"");
            let bytes = text.as_bytes();
            let halves = (0..bytes.len()).map(|at| vec![&bytes[..at], &bytes[at..]]);
            for pieces in halves.chain([bytes.chunks(1).collect()]) {
                let (out, seen) = watch(&pieces, true);
                assert_eq!(out, renamed, "{name}");
                assert_eq!((seen.chunks, seen.usage), (chunks, expected), "{name}");
                assert_eq!(seen.end, Some(StreamEnd::Complete), "{name}");
            }
        }
    }
}

#[test]
fn the_usage_chunk_is_dropped_unless_asked_for() {
    let text = capture("vllm/chat.sse").replace("smollm2", "pub");
    let (out, seen) = watch(&[text.as_bytes()], false);
    let kept: String =
        text.split_inclusive("\n\n").filter(|event| !event.contains("usage")).collect();
    assert_eq!(out, kept);
    assert_eq!(seen.usage, usage(33, None, 3));

    // Here usage rides on the finish chunk, which must stay.
    let (out, _) = watch(&[capture("llamacpp/completions.sse").as_bytes()], false);
    assert!(out.contains("\"finish_reason\":\"length\""));
}

#[test]
fn a_failed_stream_never_passes_as_finished() {
    for (name, status) in [("vllm/killed.sse", 500), ("llamacpp/kv-full.sse", 500)] {
        let (out, seen) = watch(&[capture(name).as_bytes()], true);
        assert!(!out.contains("[DONE]") && !out.contains("error"), "{out}");
        assert!(matches!(seen.end, Some(StreamEnd::Failed(error)) if error.status == Some(status)));
    }
    let (_, seen) = watch(&[capture("ollama/killed.sse").as_bytes()], true);
    assert_eq!(seen.end, Some(StreamEnd::Truncated));

    let text = capture("ollama/chat.sse");
    for cut in 0..text.find("\"length\"").unwrap() {
        let (out, seen) = watch(&[&text.as_bytes()[..cut]], true);
        assert_eq!(seen.end, Some(StreamEnd::Truncated));
        assert!(out.is_empty() || out.ends_with("\n\n"), "half an event was passed on: {out}");
    }
}

#[test]
fn an_error_in_the_flat_shape_becomes_one_that_sdks_raise() {
    let (_, seen) =
        watch(&[b"data: {\"object\":\"error\",\"message\":\"full\",\"code\":503}\n\n"], true);
    let Some(StreamEnd::Failed(error)) = seen.end else { panic!() };
    assert_eq!(error.status, Some(503));
    assert!(
        error.to_event(Endpoint::Chat, None).starts_with(b"data: {\"error\":{\"message\":\"full\"")
    );
}

#[test]
fn the_first_token_is_text_reasoning_or_a_tool_call() {
    let role =
        br#"data: {"choices":[{"delta":{"role":"assistant","content":"","tool_calls":[ ]}}]}"#;
    for delta in [
        r#""content":" ""#,
        r#""reasoning":"a""#,
        r#""reasoning_content":"a""#,
        r#""tool_calls":[{"index":0}]"#,
    ] {
        let token = format!("data:{{\"choices\":[{{\"delta\":{{{delta}}}}}]}}\n\n");
        let token = token.as_bytes();
        let (_, seen) = watch(&[role, b"\n\n: ping\n\n", token, b": ping\n\n", token], true);
        assert_eq!(seen.first_token, Some(Moment::ORIGIN + Duration::from_millis(3)), "{delta}");
        assert_eq!(seen.decode_time(), Some(Duration::from_millis(2)));
        assert_eq!(seen.gaps.total(), Duration::from_millis(2));
    }
}

#[test]
fn a_finish_without_done_or_a_last_blank_line_is_whole() {
    let finish = r#"data: {"choices":[{"delta":{"content":"a"},"finish_reason":"eos"}]}"#;
    for text in [finish.to_owned(), format!("{finish}\n\n"), format!("{finish}\n\ndata: [DONE]\n")]
    {
        let (out, seen) = watch(&[text.as_bytes()], true);
        assert_eq!(out, text);
        assert_eq!(
            (seen.end, seen.finish_reason),
            (Some(StreamEnd::Complete), Some(FinishReason::Other))
        );
    }
}

#[test]
fn data_on_several_lines_is_read_and_renamed() {
    let text =
        "data: {\"model\":\"own\",\ndata: \"choices\":[{\"text\":\"a\"}]}\n\ndata: [DONE]\n\n";
    let (out, seen) = watch(&[text.as_bytes()], true);
    assert_eq!((out, seen.chunks), (text.replace("own", "pub"), 1));
}

#[test]
fn an_endless_event_is_cut_off() {
    let (_, seen) = watch(&[b"data: ", &[b'x'; 5000]], true);
    assert_eq!(seen.end, Some(StreamEnd::EventTooLarge));
}

#[test]
fn damaged_streams_give_one_result_however_they_are_split() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..1000 {
        let mut bytes = capture("ollama/chat.sse").into_bytes();
        for _ in 0..rng.usize(1..6) {
            let at = rng.usize(..bytes.len());
            bytes.insert(at, *rng.choice(b"\n\n\n\r\":{} ").unwrap());
        }
        let (whole_out, whole) = watch(&[&bytes], false);
        let (out, seen) = watch(&bytes.chunks(rng.usize(1..40)).collect::<Vec<_>>(), false);
        assert_eq!(
            (out, seen.chunks, seen.usage, seen.end),
            (whole_out, whole.chunks, whole.usage, whole.end)
        );
    }
}

#[test]
fn whole_replies_change_only_in_the_model_name() {
    for (name, expected) in [
        ("llamacpp/chat.json", usage(33, Some(0), 8)),
        ("ollama/chat.json", usage(12, None, 8)),
        ("vllm/chat.json", usage(33, None, 8)),
    ] {
        let reply = WholeReply::read(Endpoint::Chat, capture(name).into(), "p\"b").unwrap();
        assert_eq!(reply.body, capture(name).replace("\"smollm2\"", r#""p\"b""#));
        assert_eq!((reply.usage, reply.finish_reason), (expected, Some(FinishReason::Length)));
    }
    for failure in [r#"{"error":"full"}"#, "<html>full</html>", r#"{"status":"full"}"#] {
        assert!(
            WholeReply::read(Endpoint::Chat, failure.into(), "pub")
                .unwrap_err()
                .message
                .contains("full")
        );
    }
}

#[test]
fn responses_and_messages_are_read_renamed_and_never_whole_when_cut() {
    for (engine, expected) in [("llamacpp", 33), ("ollama", 12), ("vllm", 33)] {
        for endpoint in [Endpoint::Responses, Endpoint::Messages] {
            let text = capture(&format!("{engine}/{endpoint}.sse"));
            let pieces: Vec<_> = text.as_bytes().chunks(7).collect();
            let (out, seen) = watch_on(endpoint, &pieces, false);
            assert_eq!(out, text.replace("\"smollm2\"", "\"pub\""));
            assert_eq!(
                (seen.usage.prompt, seen.usage.output, seen.chunks),
                (Some(expected), Some(4), 4)
            );
            assert_eq!(seen.end, Some(StreamEnd::Complete));
            assert_eq!(seen.response_id.is_some(), endpoint == Endpoint::Responses);

            let cut = text.rfind("event: message_delta").or(text.rfind("event: ")).unwrap();
            for ending in ["", "data: [DONE]\n\n"] {
                let pieces = [&text.as_bytes()[..cut], ending.as_bytes()];
                assert_eq!(watch_on(endpoint, &pieces, false).1.end, Some(StreamEnd::Truncated));
            }

            let text = capture(&format!("{engine}/{endpoint}.json"));
            let reply = WholeReply::read(endpoint, text.clone().into(), "pub").unwrap();
            assert_eq!(reply.body, text.replace("\"smollm2\"", "\"pub\""));
            assert_eq!((reply.usage.prompt, reply.usage.output), (Some(expected), Some(4)));
        }
    }
}

#[test]
fn a_reply_that_the_engine_gave_up_is_a_failure() {
    for (endpoint, event) in [
        (Endpoint::Chat, r#"{"choices":[{"delta":{},"finish_reason":"abort"}]}"#),
        (Endpoint::Responses, r#"{"type":"response.failed","response":{"id":"r"}}"#),
        (Endpoint::Responses, r#"{"type":"error","message":"gone"}"#),
        (Endpoint::Messages, r#"{"type":"error","error":{"type":"api_error"}}"#),
    ] {
        let (out, seen) =
            watch_on(endpoint, &[format!("data: {event}\n\ndata: [DONE]\n\n").as_bytes()], true);
        assert!(out.is_empty() && matches!(seen.end, Some(StreamEnd::Failed(_))), "{event}");
    }
    assert_eq!(
        watch(&[b"data: <html>\n\ndata: [DONE]\n\n"], true).1.end,
        Some(StreamEnd::Truncated)
    );
}

#[test]
fn usage_is_read_under_other_names_and_a_reply_without_it_is_sized() {
    let read = |endpoint, body: &'static str| WholeReply::read(endpoint, body.into(), "p").unwrap();
    let ranked = read(Endpoint::Rerank, r#"{"results":[],"usage":{"total_tokens":900}}"#);
    assert_eq!((ranked.usage.prompt, ranked.usage.output), (Some(900), None));
    let heard = r#"{"usage":{"input_tokens":14,"output_tokens":45,"total_tokens":59}}"#;
    assert_eq!(read(Endpoint::Transcriptions, heard).usage, usage(14, None, 45));
    let bare =
        read(Endpoint::Chat, r#"{"choices":[{"message":{"content":"Four short words here"}}]}"#);
    assert_eq!((bare.usage, bare.rough_output_tokens), (Usage::default(), Some(6)));
}

#[test]
fn decode_time_covers_every_token_that_the_engine_counts() {
    let event = |json: String| format!("data: {json}\n\n");
    let chat = |text: &str| event(format!(r#"{{"choices":[{{"delta":{{"content":"{text}"}}}}]}}"#));
    let completion = |text: &str| event(format!(r#"{{"choices":[{{"text":"{text}"}}]}}"#));
    let message = |text: &str| {
        event(format!(r#"{{"type":"content_block_delta","delta":{{"text":"{text}"}}}}"#))
    };
    let response =
        |text: &str| event(format!(r#"{{"type":"response.output_text.delta","delta":"{text}"}}"#));
    type TextEvent<'a> = &'a dyn Fn(&str) -> String;
    let apis: [(_, TextEvent); 4] = [
        (Endpoint::Chat, &chat),
        (Endpoint::Completions, &completion),
        (Endpoint::Messages, &message),
        (Endpoint::Responses, &response),
    ];
    let decode_ms = |endpoint, events: &[String]| {
        let pieces: Vec<_> = events.iter().map(String::as_bytes).collect();
        watch_on(endpoint, &pieces, true).1.decode_time().unwrap().as_millis()
    };
    for (endpoint, chunk) in apis {
        assert_eq!(decode_ms(endpoint, &["", "", "a", "", "b", ""].map(chunk)), 5, "{endpoint}");
    }

    let finish = r#"{"choices":[{"delta":{"content":""},"finish_reason":"stop"}]}"#;
    for (counted, expected) in [(2, 1), (3, 2), (4, 3)] {
        let usage = format!(r#"{{"usage":{{"prompt_tokens":9,"completion_tokens":{counted}}}}}"#);
        let events = [chat(""), chat("a"), chat("b"), event(finish.into()), event(usage)];
        assert_eq!(decode_ms(Endpoint::Chat, &events), expected, "{counted} tokens");
    }
}

#[test]
fn the_longest_of_several_choices_is_told_from_where_the_others_finish() {
    let cases =
        [&[7][..], &[50, 50], &[3, 100], &[100, 3], &[20, 90, 40, 90], &[10; 16], &[20; 64]];
    let styles = [(false, false), (false, true), (true, false), (true, true)];
    for (lengths, (ends_with_token, is_packed)) in
        cases.into_iter().flat_map(|lengths| styles.map(|style| (lengths, style)))
    {
        let mut seen = StreamObserver::new(&StreamOptions {
            endpoint: Endpoint::Chat,
            public_model: "pub",
            keep_usage: true,
            // An engine need not heed it.
            choices: lengths.len().max(4) as u32,
            cut_count: None,
            max_event_bytes: 8192,
        });
        let (longest, all) = (*lengths.iter().max().unwrap(), lengths.iter().sum::<u32>());
        for step in 1..=longest + 1 {
            let choice = |(index, &length): (usize, &u32)| {
                let last = length + u32::from(!ends_with_token);
                let delta = if step <= length { r#"{"content":"a"}"# } else { "{}" };
                let reason = if step == last { r#""stop""# } else { "null" };
                (step <= last).then(|| {
                    format!(r#"{{"index":{index},"delta":{delta},"finish_reason":{reason}}}"#)
                })
            };
            let choices: Vec<_> = lengths.iter().enumerate().filter_map(choice).collect();
            for chunk in choices.chunks(if is_packed { usize::MAX } else { 1 }) {
                let event = format!("data: {{\"choices\":[{}]}}\n\n", chunk.join(","));
                seen.feed(Moment::ORIGIN, event.into());
            }
        }
        let told = seen.tokens_of_longest_choice(all);
        // A chunk with one choice's finish and another's token does not tell whose the token is.
        let slack = if is_packed && !ends_with_token { 2 } else { 0 };
        assert!(
            told.abs_diff(longest) <= slack,
            "{told} of {lengths:?} {ends_with_token} {is_packed}"
        );
    }
}

#[test]
fn a_whole_reply_with_pythons_numbers_or_a_bad_byte_is_passed_on_under_its_public_name() {
    let reply = |model: &str| {
        let choices =
            &b"{\"choices\":[{\"text\":\"NaN \\\" \xff\",\"logprobs\":[NaN,-Infinity,Infinity]}],"
                [..];
        [choices, format!(r#""model":"{model}","usage":{{"completion_tokens":3}}}}"#).as_bytes()]
            .concat()
    };
    let read = WholeReply::read(Endpoint::Completions, reply("own").into(), "public").unwrap();
    assert_eq!((read.body.to_vec(), read.usage.output), (reply("public"), Some(3)));
}

#[test]
fn a_transcript_is_the_text_that_was_passed_on_wherever_the_stream_is_split_or_cut() {
    let mut rng = fastrand::Rng::with_seed(18);
    for _ in 0..500 {
        let mut stream = String::new();
        for _ in 0..rng.usize(1..12) {
            let text = rng.choice(["a", " word", "é", "\"", "\\", "\n\n", "😀", ""]).unwrap();
            let chunk =
                serde_json::json!({"model": "own", "choices": [{"delta": {"content": text}}]});
            stream += &format!("data: {chunk}\n\n");
        }
        let mut observer = StreamObserver::new(&StreamOptions {
            endpoint: Endpoint::Chat,
            public_model: "public",
            keep_usage: true,
            choices: 1,
            max_event_bytes: 1000,
            cut_count: None,
        });
        observer.keep_transcript();
        let (mut rest, mut passed) = (&stream.as_bytes()[..rng.usize(..=stream.len())], Vec::new());
        while !rest.is_empty() {
            let whole_event = rest.windows(2).position(|it| it == b"\n\n").map(|at| at + 2);
            let length = whole_event.filter(|_| rng.bool()).unwrap_or(rng.usize(1..=rest.len()));
            let chunk = rest.split_off(..length).unwrap();
            passed.extend(observer.feed(Moment::ORIGIN, chunk.to_vec().into()));
        }
        if rng.bool() {
            passed.extend(observer.close(Moment::ORIGIN));
        }
        assert!(passed.is_empty() || passed.ends_with(b"\n\n"));
        let text_of = |data: &[u8]| {
            let chunk: serde_json::Value = serde_json::from_slice(data).unwrap();
            chunk["choices"][0]["delta"]["content"].as_str().unwrap().to_owned()
        };
        let text: String =
            tailwise_protocol::sse::each_data(&passed).map(|it| text_of(&it)).collect();
        assert_eq!(observer.transcript.unwrap().text(), text);
    }
}
