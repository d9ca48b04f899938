//! What connections and the admin API's lists may hold.

use bytes::Bytes;
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::support::*;

const TWO_TENANTS: &str = "tenants.t.keys = ['t']\ntenants.u.keys = ['u']";

fn unfinished_head(bytes: usize) -> String {
    format!("POST {CHAT} HTTP/1.1\r\nx-long: {}", "x".repeat(bytes))
}

#[test]
fn a_head_of_up_to_64_kib_passes_over_both_protocols() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, cookie) = (Gateway::over(&mocks, ""), "x".repeat(60_000));
    gateway.call(&chat("Hi").header("cookie", &cookie)).served_by();
    let mut endless = Client::connect(gateway.api);
    endless.write(&unfinished_head(64 << 10)[..64 << 10]);
    assert_eq!(endless.finish().status, 431);

    let status = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let socket = TokioIo::new(tokio::net::TcpStream::connect(gateway.api).await.unwrap());
        let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket);
        let (mut sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let request = http::Request::post(format!("http://{}{CHAT}", gateway.api));
        let request = request.header("cookie", cookie).body(Full::<Bytes>::from(chat("Hi").body));
        sender.send_request(request.unwrap()).await.unwrap().status()
    });
    assert_eq!(status, 200);
}

#[test]
fn unfinished_heads_count_towards_the_budget_and_the_oldest_make_room() {
    let mocks = Mock::fleet(["a"]);
    let config = format!("{TWO_TENANTS}\nlimits = {{ max_body = '1MB', max_buffered = '64MiB' }}");
    let gateway = Gateway::over(&mocks, &config);
    let mut keyed = gateway.open(&chat("Hi").key("t"));
    keyed.finish().served_by();
    keyed.write(&unfinished_head(60_000));
    wait_until("it is counted", || gateway.metric("buffered_bytes") > 60_000.0);

    let hold = |_| {
        let mut client = Client::connect(gateway.api);
        client.try_write(unfinished_head(60_000));
        client
    };
    let mut flood: Vec<_> = (0..150).map(hold).collect();
    assert!(keyed.is_dropped_by_server() && flood[0].is_dropped_by_server());
    let share = f64::from(8 << 20);
    wait_until("their share is full", || gateway.metric("buffered_bytes") > share * 0.9);
    gateway.call(&chat("Hi").key("u").header("cookie", &"x".repeat(60_000))).served_by();
    assert!(gateway.metric("buffered_bytes") <= share && flood[149].has_heard_nothing());
    drop(flood);
    gateway.wait_for_metric("buffered_bytes", 0);
}

#[test]
fn an_unfinished_tls_handshake_or_http2_head_is_counted_too() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    // A ClientHello that claims 60,000 bytes, and HEADERS that a CONTINUATION must follow.
    let hello = [&[22, 3, 1, 0x3e, 0x80, 1, 0, 0xea, 0x60][..], &[0; 15_996]].concat();
    let settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let headers = [0, 0x3e, 0x80, 1, 0, 0, 0, 0, 1, 0, 1, b'x', 0x7f, 0xff, 0xff, 1];
    let frames = [&settings[..], &headers, &[b'x'; 15_993]].concat();
    for (config, bytes) in [("tls = { cert = 'api.pem', key = 'api.key' }", hello), ("", frames)] {
        let mocks = Mock::fleet(["a"]);
        let setup = Setup::new(&mocks, config);
        setup.sandbox.write("api.pem", &made.cert.pem());
        setup.sandbox.write("api.key", &made.signing_key.serialize_pem());
        let gateway = setup.start();
        let mut client = Client::connect(gateway.api);
        wait_until("it is accepted", || gateway.metric("buffered_bytes") > 0.0);
        let silent = gateway.metric("buffered_bytes") as u32;
        assert!(client.try_write(&bytes));
        gateway.wait_for_metric("buffered_bytes", silent + bytes.len() as u32);
    }
}

#[test]
fn neither_clients_without_a_key_nor_one_tenant_can_take_every_connection() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, &format!("{TWO_TENANTS}\nlimits.max_connections = 8"));
    let connect = |request: Request| {
        let mut client = gateway.open(&request);
        (client.finish(), client)
    };
    let (_, mut oldest) = connect(Request::get("/health"));
    let _keyless: Vec<_> = (0..100).map(|_| connect(chat("Hi"))).collect();
    assert!(oldest.is_dropped_by_server());

    let held: Vec<_> = (0..7).map(|_| connect(chat("Hi").key("t"))).collect();
    assert!(held[..6].iter().all(|(reply, _)| reply.status == 200));
    held[6].0.assert_error(503, "overloaded");
    assert_has(&held[6].0.body, "its share of 8");
    gateway.call(&chat("Hi").key("u")).served_by();
}

#[test]
fn tenants_come_in_pages() {
    let tenant = |nth| format!("tenants.t{nth}.keys = ['key-{nth}']\n");
    let (mocks, config) = (Mock::fleet(["a"]), (0..5).map(tenant).collect::<String>());
    let gateway = Gateway::over(&mocks, &config);
    let page = |query: &str| {
        let page = gateway.admin_json(&format!("/api/tenants?{query}"));
        let tenants = page["tenants"].as_array().unwrap().iter();
        let names: Vec<_> = tenants.map(|tenant| tenant["name"].as_str().unwrap()).collect();
        format!("{} {}", names.join(","), page["next"])
    };
    assert_eq!(page(""), "t0,t1,t2,t3,t4 null");
    assert_eq!(page("limit=2"), "t0,t1 \"t1\"");
    assert_eq!(page("limit=2&after=t1"), "t2,t3 \"t3\"");
    assert_eq!(page("limit=2&after=t2-since-removed"), "t3,t4 null");
    gateway.call(&chat("Hi").key("key-3")).served_by();
    gateway.records(1);
    assert_eq!(page("busiest=1"), "t3 null");
    for query in ["limit=0", "limit=10001", "limit=x", "busiest=1&after=t0"] {
        let reply = gateway.call_admin(&Request::get(&format!("/api/tenants?{query}")));
        reply.assert_error(400, "invalid_request");
    }
}
