//! What `fuzz/run` has found.

#![allow(clippy::unwrap_used)]

use tailwise_core::{Endpoint, Moment};
use tailwise_protocol::{RequestView, StreamObserver, StreamOptions, walk_prompt};

#[test]
fn a_reasoning_item_reads_the_same_however_it_is_spelt() {
    let pieces = |content: &str| {
        let body =
            format!(r#"{{"model":"m","input":[{{"type":"reasoning","content":{content}}}]}}"#);
        let view = RequestView::scan(Endpoint::Responses, body.as_bytes()).unwrap();
        let mut pieces = Vec::new();
        walk_prompt(&view, &mut |piece| pieces.push(format!("{piece:?}")));
        pieces
    };
    assert_eq!(pieces(r#"[{"text":"é"}]"#), pieces(r#"[ { "text": "\u00e9" } ]"#));
    assert_ne!(pieces(r#"[{"text":"a"}]"#), pieces(r#"[{"text":"b"}]"#));
}

#[test]
fn only_the_model_is_renamed_in_an_event_of_several_lines() {
    for event in [
        "data: {\"choices\":[{\"text\":\"m\"}],\ndata: \"model\":NAME}\n\n",
        ": \"m\"\r\ndata:\r\ndata:  {\"model\": \r\ndata:NAME\r\ndata: ,\"id\":\"m\"}\r\n\r\n",
    ] {
        let mut observer = StreamObserver::new(&StreamOptions {
            endpoint: Endpoint::Completions,
            public_model: "pub",
            keep_usage: true,
            choices: 1,
            cut_count: None,
            max_event_bytes: 4096,
        });
        let passed = observer.feed(Moment::ORIGIN, event.replace("NAME", "\"m\"").into());
        assert_eq!(passed, event.replace("NAME", "\"pub\""));
    }
}
