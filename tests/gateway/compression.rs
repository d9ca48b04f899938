//! Request bodies with a `Content-Encoding`.

use std::io::Read;

use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};

use crate::support::*;

const CODINGS: [&str; 3] = ["gzip", "deflate", "zstd"];

fn pack(coding: &str, text: &str) -> Vec<u8> {
    let (plain, mut packed) = (text.as_bytes(), Vec::new());
    let mut encoder: Box<dyn Read> = match coding {
        "gzip" => Box::new(GzEncoder::new(plain, Compression::fast())),
        "deflate" => Box::new(ZlibEncoder::new(plain, Compression::fast())),
        _ => Box::new(zstd::stream::read::Encoder::new(plain, 1).unwrap()),
    };
    encoder.read_to_end(&mut packed).unwrap();
    packed
}

fn send(gateway: &Gateway, coding: &str, packed: &[u8]) -> Reply {
    gateway.upload(Request::post(CHAT, "").header("content-encoding", coding), packed).finish()
}

#[test]
fn the_engine_gets_the_plain_body() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let body = chat(&words(0, 20_000)).body;
    for coding in CODINGS {
        send(&gateway, coding, &pack(coding, &body)).served_by();
        let seen = mocks[0].posts().pop().unwrap();
        assert!(seen.body == body && seen.head.header("content-encoding").is_none(), "{coding}");
    }
}

#[test]
fn a_small_body_that_expands_past_the_limit_is_refused_and_leaves_nothing_held() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits.max_body = '100kB'");
    let bomb = chat(&"x".repeat(400_000)).body;
    // Members and frames may follow each other, so these expand to many megabytes.
    let repeated = ["gzip", "zstd"].map(|coding| (coding, 50));
    for (coding, times) in CODINGS.map(|coding| (coding, 1)).into_iter().chain(repeated) {
        let packed = pack(coding, &bomb);
        let reply = send(&gateway, coding, &packed.repeat(times.min(100_000 / packed.len())));
        reply.assert_error(413, "request_too_large");
        assert_has(&reply.body, "decompressed");
    }
    gateway.wait_for_metric("buffered_bytes", 0);
    assert!(mocks[0].posts().is_empty());
}

#[test]
fn a_cut_body_or_an_unknown_coding_reaches_no_backend() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, body) = (Gateway::over(&mocks, ""), chat("Hi").body);
    for coding in CODINGS {
        let packed = pack(coding, &body);
        send(&gateway, coding, &packed[..packed.len() / 2]).assert_error(400, "invalid_request");
    }
    for coding in ["br", "gzip, gzip"] {
        send(&gateway, coding, &pack("gzip", &body)).assert_error(400, "invalid_request");
    }
    assert!(mocks[0].posts().is_empty());
}
