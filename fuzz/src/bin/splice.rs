//! A spliced request or reply has the original's value, apart from the intended changes.

#![no_main]

use bytes::Bytes;
use serde_json::Value;
use tailwise_core::Endpoint;
use tailwise_fuzz::{Input, Parsed, flag, limit, parse, shadowed_members};
use tailwise_protocol::{Dialect, RequestView, WholeReply};

const NAME: &str = "a \"name\"\\é";
const SALT: &str = "a \"salt\"";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(input) = Input::of(bytes) else { return };
    let body = Bytes::copy_from_slice(input.body);
    check_request(input, &body);
    check_reply(input.endpoint, &body);
    check_form(&body);
});

fn check_request(input: Input<'_>, body: &Bytes) {
    let endpoint = input.endpoint;
    let Ok(mut view) = RequestView::scan(endpoint, body) else { return };
    let dialect = Dialect {
        model: input.option(0).then_some(NAME),
        takes_cache_salt: input.option(1),
        takes_one_limit: input.option(2),
        needs_max_tokens: input.option(3),
        ..Dialect::default()
    };
    let is_salted = input.option(4);
    if is_salted {
        view.set_cache_salt(SALT.into());
    }
    let spliced = view.rewrite.apply(body, dialect).concat();
    // This also shows that no key was added beside one that was there.
    assert_eq!(
        RequestView::scan(endpoint, &spliced).unwrap().model,
        dialect.model.unwrap_or(&view.model)
    );

    let Parsed::Plain(original) = parse(body) else { return };
    let mut expected = original.clone();
    if let Some(name) = dialect.model {
        expected["model"] = name.into();
    }
    if is_salted && dialect.takes_cache_salt && !endpoint.is_opaque() {
        expected["cache_salt"] = SALT.into();
    }
    if matches!(endpoint, Endpoint::Chat | Endpoint::Completions) {
        let has_usage = flag(&original["stream_options"]["include_usage"]) == Some(true);
        if flag(&original["stream"]) == Some(true) && !has_usage {
            expected["stream_options"]["include_usage"] = true.into();
        }
        match limit(&original).filter(|_| !original["max_completion_tokens"].is_null()) {
            Some(limit) if dialect.needs_max_tokens => expected["max_tokens"] = limit.into(),
            Some(_) if dialect.takes_one_limit => {
                expected.as_object_mut().unwrap().remove("max_tokens");
            }
            _ => {}
        }
    }
    assert_eq!(serde_json::from_slice::<Value>(&spliced).unwrap(), expected);
}

fn check_reply(endpoint: Endpoint, body: &Bytes) {
    let Ok(reply) = WholeReply::read(endpoint, body.clone(), NAME) else { return };
    match (parse(body), parse(&reply.body)) {
        // A reply with Python's `NaN` or a bad byte is passed on.
        (Parsed::Invalid, _) => {}
        (_, Parsed::Invalid) => panic!("{reply:?} is not JSON"),
        (Parsed::Plain(mut original), Parsed::Plain(spliced))
            if shadowed_members(body, &original) == 0 =>
        {
            for place in ["/model", "/message/model", "/response/model"] {
                if spliced.pointer(place).is_some_and(|model| model == NAME) {
                    *original.pointer_mut(place).unwrap() = NAME.into();
                }
            }
            assert_eq!(spliced, original);
            let is_chat = !matches!(endpoint, Endpoint::Messages | Endpoint::Responses);
            assert!(!is_chat || spliced["model"].is_null() || spliced["model"] == NAME);
        }
        _ => {}
    }
}

/// Renaming a form's model and naming it back gives the same bytes.
fn check_form(body: &Bytes) {
    let rename = |body: &Bytes, name: &str| {
        let content_type = "multipart/form-data; boundary=b";
        let view = RequestView::scan_form(Endpoint::Transcriptions, content_type, body).ok()?;
        let pieces = view.rewrite.apply(body, Dialect { model: Some(name), ..Dialect::default() });
        Some((view.model, Bytes::from(pieces.concat())))
    };
    if let Some((model, renamed)) = rename(body, NAME) {
        assert_eq!(rename(&renamed, &model), Some((NAME.into(), body.clone())));
    }
}
