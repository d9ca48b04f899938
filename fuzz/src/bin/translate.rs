//! The body is taken for a request, for a chat's stream and for a chat's whole reply. Whatever the
//! codecs make of each is JSON, and a stream's events are in order however its bytes are split.

#![no_main]

use bytes::Bytes;
use tailwise_core::{Endpoint, Moment, Parameters};
use tailwise_fuzz::{Input, Parsed, parse};
use tailwise_protocol::{
    Encoder, ReplyOptions, RequestView, StreamEnd, StreamObserver, StreamOptions, Translation, sse,
};

const MESSAGES: &[u8] = br#"{"model":"m","messages":[],"stop_sequences":["s"]}"#;
const RESPONSES: &[u8] = br#"{"model":"m","tools":[{"type":"custom","name":"c"}]}"#;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| Input::of(bytes).into_iter().for_each(check));

fn check(input: Input<'_>) {
    for (api, request) in [(Endpoint::Messages, MESSAGES), (Endpoint::Responses, RESPONSES)] {
        if let Some(translation) = translate(api, input.body) {
            check_request(&translation.body);
            // A response repeats parts of its request.
            check_events(&stream(translation.encoder, [&b"data: {}\n\n"[..]]).0, false);
        }
        let encoder = || translate(api, request).unwrap().encoder;
        if let Ok(whole) = encoder().whole(input.body, input.option(0)) {
            assert!(!matches!(parse(&whole), Parsed::Invalid));
        }
        let (events, is_complete) = stream(encoder(), [input.body]);
        let size = 1 + usize::from(input.options >> 2);
        assert_eq!(stream(encoder(), input.body.chunks(size)), (events.clone(), is_complete));
        check_events(&events, is_complete);
    }
}

fn translate(api: Endpoint, body: &[u8]) -> Option<Translation> {
    let reply = ReplyOptions { nonce: 1, model: "m".into(), created_at: 0, max_bytes: 512 };
    let view = RequestView::scan(api, body).ok()?;
    let translated = view.rewrite.translated(body, Parameters::NONE, "max_tokens", reply);
    // The chat is scanned in its turn, and must never be what that finds fault with.
    translated.inspect_err(|error| assert!(!error.to_string().starts_with("the body "))).ok()
}

fn check_request(chat: &[u8]) {
    let Parsed::Plain(chat) = parse(chat) else { return };
    assert!(chat["n"].is_null());
    let roles = chat["messages"].as_array().unwrap().iter().map(|it| it["role"].as_str().unwrap());
    let roles: Vec<_> = roles.collect();
    assert!(
        roles.windows(2).all(|two| two[1] != "system" && (two[0] != two[1] || two[0] == "tool"))
    );
}

fn stream<'a>(mut encoder: Encoder, pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<u8>, bool) {
    let mut observer = StreamObserver::new(&StreamOptions {
        endpoint: Endpoint::Chat,
        public_model: "m",
        keep_usage: true,
        choices: 1,
        cut_count: None,
        max_event_bytes: usize::MAX,
    });
    let mut events = Vec::new();
    for piece in pieces.into_iter().map(Some).chain([None]) {
        let passed = match piece {
            Some(piece) => observer.feed(Moment::ORIGIN, Bytes::copy_from_slice(piece)),
            None => observer.close(Moment::ORIGIN),
        };
        events.extend_from_slice(&encoder.follow(&mut observer, &passed));
    }
    (events, observer.end == Some(StreamEnd::Complete))
}

fn check_events(events: &[u8], is_complete: bool) {
    let (mut blocks, mut is_open, mut has_ended) = (0, false, false);
    for (number, data) in sse::each_data(events).enumerate() {
        assert!(!has_ended);
        let event = match parse(&data) {
            Parsed::Plain(event) => event,
            Parsed::Exotic => return,
            Parsed::Invalid => panic!("an event is not JSON"),
        };
        assert!(event.get("sequence_number").is_none_or(|own| *own == number));
        let kind = event["type"].as_str().unwrap();
        let opens = matches!(kind, "content_block_start" | "response.output_item.added");
        match event.get("index").or(event.get("output_index")) {
            Some(index) => assert!(*index == blocks && is_open != opens),
            None => assert!(!is_open),
        }
        is_open |= opens;
        if matches!(kind, "content_block_stop" | "response.output_item.done") {
            (blocks, is_open) = (blocks + 1, false);
        }
        has_ended = matches!(kind, "message_stop" | "response.completed" | "response.incomplete");
    }
    assert_eq!(has_ended, is_complete);
}
