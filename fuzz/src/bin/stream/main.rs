//! A stream reads the same however its bytes are split, and as it does when each event is parsed.

#![no_main]

mod oracle;

use bytes::Bytes;
use tailwise_core::{FinishReason, Moment};
use tailwise_fuzz::{Input, Parsed, parse};
use tailwise_protocol::{StreamEnd, StreamObserver, StreamOptions, Usage};

const PUBLIC: &str = "pub";

#[derive(Debug, Default, PartialEq)]
struct Observed {
    chunks: u32,
    usage: Usage,
    finish_reason: Option<FinishReason>,
    response_id: Option<String>,
    end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Complete,
    Failed,
    Truncated,
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| Input::of(bytes).into_iter().for_each(check));

fn check(input: Input<'_>) {
    let options = StreamOptions {
        endpoint: input.endpoint,
        public_model: PUBLIC,
        keep_usage: input.option(0),
        choices: 2 - u32::from(input.option(1)),
        cut_count: None,
        max_event_bytes: usize::MAX,
    };
    let (observed, passed) = watch(&options, [input.body]);
    let passed = oracle::events(&passed);

    let size = 1 + usize::from(input.options >> 2);
    let by_size = watch(&options, input.body.chunks(size));
    let by_line = watch(&options, input.body.split_inclusive(|byte| b"\r\n".contains(byte)));
    for (observed_in_pieces, passed_in_pieces) in [by_size, by_line] {
        assert_eq!(observed_in_pieces, observed);
        assert_eq!(oracle::events(&passed_in_pieces), passed);
    }

    if let Some((expected, for_client)) = oracle::read(&options, input.body) {
        assert_eq!(observed, expected);
        assert_eq!(passed.iter().map(oracle::Event::meaning).collect::<Vec<_>>(), for_client);
    }
}

fn watch<'a>(
    options: &StreamOptions<'_>,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> (Observed, Vec<u8>) {
    let mut observer = StreamObserver::new(options);
    let mut passed = Vec::new();
    for piece in pieces {
        passed.extend_from_slice(&observer.feed(Moment::ORIGIN, Bytes::copy_from_slice(piece)));
    }
    passed.extend_from_slice(&observer.close(Moment::ORIGIN));
    let StreamObserver { chunks, usage, finish_reason, response_id, end, .. } = observer;
    let end = end.map(|end| match end {
        StreamEnd::Complete => End::Complete,
        StreamEnd::Truncated | StreamEnd::EventTooLarge | StreamEnd::PromptCut => End::Truncated,
        StreamEnd::Untranslatable(_) => panic!("nothing is translated here"),
        StreamEnd::Failed(error) => {
            // The client must find the error as an event of its own, after what it was passed.
            let bytes = [&passed[..], &error.to_event(options.endpoint, None)].concat();
            let data = oracle::events(&bytes).last().and_then(oracle::Event::data).unwrap();
            match parse(&data) {
                Parsed::Plain(event) => {
                    assert!(!event.get("response").unwrap_or(&event)["error"].is_null())
                }
                Parsed::Exotic => {}
                Parsed::Invalid => panic!("the error event is not JSON"),
            }
            End::Failed
        }
    });
    (Observed { chunks, usage, finish_reason, response_id, end }, passed)
}
