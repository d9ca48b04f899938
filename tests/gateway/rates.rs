use crate::support::*;

fn header(reply: &Reply, name: &str) -> String {
    reply.head.header(&format!("x-ratelimit-{name}")).unwrap_or_default().to_owned()
}

#[test]
fn requests_a_minute_are_counted_down_and_retry_after_is_true() {
    let mocks = Mock::fleet(["a"]);
    let config = "tenants.t = { keys = ['k'], requests_per_minute = 20 }\ntenants.u.keys = ['u']";
    let gateway = Gateway::over(&mocks, config);
    let first = gateway.call(&stream("Hi").key("k"));
    let seen =
        ["limit-requests", "remaining-requests", "limit-tokens"].map(|it| header(&first, it));
    assert_eq!(seen, ["20", "19", ""]);
    assert!(header(&first, "reset-requests").ends_with('s'));
    let mut replies = (0..1000).map(|_| gateway.call(&chat("Hi").key("k")));
    let refused = replies.find(|reply| reply.status != 200).unwrap();
    refused.assert_error(429, "rate_limit_exceeded");
    assert_has(&refused.body, "20 requests a minute (requests_per_minute)");
    assert!(mocks[0].posts().len() >= 20);

    assert_eq!(header(&gateway.call(&chat("Hi").key("u")), "limit-requests"), "");
    let seconds: u64 = refused.head.header("retry-after").unwrap().parse().unwrap();
    assert!(seconds <= 3);
    pause(seconds * 1000);
    gateway.call(&chat("Hi").key("k")).served_by();
}

#[test]
fn tokens_are_reserved_by_the_likely_reply_and_settled_by_the_engines_usage() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "tenants.t = { keys = ['k'], tokens_per_minute = 600 }");
    let gate = Gate::on(&mocks);
    let large = || stream(&words(0, 350)).with("max_tokens", 32_000).key("k");
    let (mut client, mut call) = (gateway.open(&large()), gate.next());
    let refused = gateway.call(&large());
    refused.assert_error(429, "rate_limit_exceeded");
    assert_has(&refused.body, "600 tokens a minute (tokens_per_minute)");
    assert_eq!(header(&refused, "limit-tokens"), "600");

    call.begin(&(token("Hi") + USAGE));
    call.finish();
    client.finish();
    let mut client = gateway.open(&chat("Hi").with("max_tokens", 550).key("k"));
    gate.next()
        .reply(200, r#"{"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":9000}}"#);
    client.finish();
    let in_debt = gateway.call(&chat("Hi").with("max_tokens", 1).key("k"));
    assert!(in_debt.head.header("retry-after").unwrap().parse::<u32>().unwrap() > 700);
    assert_eq!(header(&in_debt, "remaining-tokens"), "0");
    assert!(header(&in_debt, "reset-tokens").contains('m'));
}

#[test]
fn a_failure_costs_no_tokens_and_a_prompt_over_the_whole_limit_is_not_told_to_retry() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "tenants.t = { keys = ['k'], tokens_per_minute = 1000 }");
    for status in [400, 400, 500, 400] {
        mocks[0].answer(move |call| call.reply(status, "{}"));
        assert_ne!(gateway.call(&chat(&words(0, 600)).key("k")).status, 429);
    }
    gateway.call(&chat(&words(0, 2000)).key("k")).assert_error(413, "request_too_large");
}
