use crate::support::*;

#[test]
fn both_listeners_refuse_a_foreign_origin_or_host() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    for (name, value) in [
        ("origin", "https://other.test"),
        ("origin", "null"),
        ("origin", "http://localhost:1"),
        ("host", "other.test"),
        ("host", "localhost.other.test"),
        ("host", "127.0.0.1.other.test:8099"),
    ] {
        gateway.call(&chat("Hi").header(name, value)).assert_error(403, "forbidden");
        gateway
            .call_admin(&Request::get("/metrics").header(name, value))
            .assert_error(403, "forbidden");
    }
    assert!(mocks[0].posts().is_empty());
    let own = format!("http://{}", gateway.api);
    for (name, value) in [("host", "localhost:8099"), ("host", "[::1]:8099"), ("origin", &own)] {
        gateway.call(&chat("Hi").header(name, value)).served_by();
    }
}

#[test]
fn the_config_can_allow_a_host_and_a_web_page() {
    let mocks = Mock::fleet(["a"]);
    let config = "allowed_hosts = [\"LLM.test\"]\nallowed_origins = [\"https://app.test/\"]";
    let gateway = Gateway::over(&mocks, config);
    let from_page = |request: Request| {
        request.header("host", "llm.test:443").header("origin", "https://app.test")
    };
    let asked =
        Request::new("OPTIONS", CHAT).header("access-control-request-headers", "authorization");
    let preflight = gateway.call(&from_page(asked));
    assert_eq!(preflight.head.header("access-control-allow-headers"), Some("authorization"));
    for (reply, status) in [(preflight, 204), (gateway.call(&from_page(stream("Hi"))), 200)] {
        assert_eq!(reply.status, status);
        assert_eq!(reply.head.header("access-control-allow-origin"), Some("https://app.test"));
    }
    gateway
        .call(&chat("Hi").header("origin", "https://app.test.other.test"))
        .assert_error(403, "forbidden");
}

#[test]
fn the_admin_token_guards_every_admin_route() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Setup::new(&mocks, "admin.token = \"t0ken\"").start_without_waiting();
    let metrics = |name, value| Request::get("/metrics").header(name, value);
    for request in [
        Request::get("/metrics"),
        Request::get("/nothing"),
        metrics("authorization", "Bearer t0ke"),
        metrics("authorization", "Basic t0ken"),
        metrics("x-api-key", ""),
    ] {
        gateway.call_admin(&request).assert_error(401, "invalid_api_key");
    }
    for request in [metrics("authorization", "bearer t0ken"), metrics("x-api-key", "t0ken")] {
        assert_has(&gateway.call_admin(&request).body, "tailwise_backend_up");
    }
    gateway.call(&Request::get("/metrics")).assert_error(404, "not_found");
}
