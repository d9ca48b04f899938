use crate::support::*;

#[test]
fn a_request_shows_in_every_counter_and_histogram() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway =
        Gateway::over(&mocks, "slo = { ttft = \"10m\", tpot = \"10m\", percentile = 95 }");
    mocks[0].answer(|call| call.replay(&capture("llamacpp/chat.sse")));
    gateway.call(&stream(&words(0, 30))).served_by();
    gateway.wait_for_metric("journal_records_total", 1);
    for (selector, value) in [
        ("requests_total model=smollm2 backend=a outcome=ok", 1.0),
        ("slo_requests_total verdict=met", 1.0),
        ("slo_target_ratio", 0.95),
        ("tokens_total kind=prompt", 33.0),
        ("tokens_total kind=cached", 32.0),
        ("tokens_total kind=output", 3.0),
        ("queue_seconds_count", 1.0),
        ("ttft_seconds_bucket le=600", 1.0),
        ("tpot_seconds_count", 1.0),
        ("itl_seconds_count", 2.0),
        ("e2e_seconds_count", 1.0),
        ("backend_slots", 2.0),
    ] {
        assert_eq!(gateway.metric(selector), value, "{selector}");
    }

    let page = gateway.metrics();
    let buckets = page.lines().filter(|line| line.starts_with("tailwise_ttft_seconds_bucket"));
    let edges: Vec<f64> = buckets
        .filter_map(|it| it.split("le=\"").nth(1)?.split('"').next()?.parse().ok())
        .filter(|it: &f64| it.is_finite())
        .collect();
    assert!(edges.len() > 50 && edges.windows(2).all(|pair| pair[1] / pair[0] < 1.34), "{edges:?}");
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert_has(include_str!("../../docs/reference/metrics.md"), &format!("`{name}`"));
    }
}

#[test]
fn junk_model_names_add_no_series() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let mut client = Client::connect(gateway.api);
    let mut series = Vec::new();
    for count in 1..=1000 {
        client = client.send(&chat("Hi").with("model", format!("junk-{count}")));
        assert_eq!(client.finish().status, 404);
        if count == 1 || count == 1000 {
            gateway.wait_for_metric("requests_total", count);
            series.push(gateway.metrics().lines().count());
        }
    }
    assert_eq!(series[0], series[1]);
}

#[test]
fn the_prefix_index_is_bounded() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits.max_prefix_blocks = 50");
    for topic in 0..40 {
        gateway.call(&chat(&words(topic, 500))).served_by();
    }
    assert!((1.0..=50.0).contains(&gateway.metric("backend_prefix_blocks")));
}

#[test]
fn the_counters_that_alerts_read_are_there_before_their_first_request() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let series = |backend| {
        let labels = format!("model=\"{MODEL}\",backend=\"{backend}\",verdict=\"missed\"");
        format!("tailwise_slo_requests_total{{{labels}}}")
    };
    for backend in ["a", ""] {
        assert_has(&gateway.metrics(), &format!("{} 0\n", series(backend)));
    }
    assert_has(&gateway.metrics(), &format!("{} 0\n", series("").replace(MODEL, "")));
    mocks[0].answer(Call::reset);
    assert_eq!(gateway.call(&stream("Hi")).status, 502);
    gateway.wait_for_metric("slo_requests_total verdict=missed", 1);
    assert_eq!(gateway.metrics().matches("verdict=\"missed\"").count(), 3);
}

#[test]
fn names_that_differ_in_their_backslashes_and_quotes_keep_their_own_labels() {
    let names = [r"corp\ml", r"corp\\ml", r#"a\"b"#, r#"a"b"#, r"end\"];
    let tables = names.iter().enumerate().map(|(key, name)| {
        format!("tenants.'{name}'.keys = ['k{key}']\nmodels.'{name}'.backends.a = '{MODEL}'\n")
    });
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, &tables.collect::<String>());
    for (key, name) in names.into_iter().enumerate() {
        gateway.call(&chat("Hi").with("model", name).key(&format!("k{key}"))).served_by();
    }
    gateway.records(names.len());
    let page = gateway.metrics();
    // JSON escapes these characters as Prometheus does.
    for quoted in names.map(|name| json!(name)) {
        assert_has(&page, &format!("tenant_requests_total{{tenant={quoted},outcome=\"ok\"}} 1\n"));
        assert_has(&page, &format!("e2e_seconds_count{{model={quoted},backend=\"a\"}} 1\n"));
    }
}

#[test]
fn a_share_of_kv_memory_that_cannot_be_is_not_passed_on() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let load = |usage| {
        format!(
            "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\nvllm:kv_cache_usage_perc {usage}\n"
        )
    };
    mocks[0].page("/metrics", 200, load("1"));
    let gateway = Gateway::over(&mocks, "");
    gateway.wait_for_metric("backend_kv_usage_ratio", 1);
    mocks[0].page("/metrics", 200, load("1e12"));
    wait_until("it is gone", || !gateway.metrics().contains("\ntailwise_backend_kv_usage_ratio"));
}
