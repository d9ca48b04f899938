use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use crate::support::*;

fn http2_client(runtime: &Runtime, gateway: &Gateway) -> http2::SendRequest<Full<Bytes>> {
    runtime.block_on(async {
        let socket = TokioIo::new(TcpStream::connect(gateway.api).await.unwrap());
        // A stream that is not read must not use up the connection's window.
        let mut builder = http2::Builder::new(TokioExecutor::new());
        let (sender, connection) =
            builder.initial_stream_window_size(65_535).handshake(socket).await.unwrap();
        tokio::spawn(connection);
        sender
    })
}

fn http2_stream(gateway: &Gateway) -> http::Request<Full<Bytes>> {
    let request = http::Request::post(format!("http://{}{CHAT}", gateway.api));
    request.body(stream("Hi").body.into()).unwrap()
}

#[test]
fn http2_streams_share_a_connection_and_are_cancelled_one_by_one() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let runtime = Runtime::new().unwrap();
    let mut sender = http2_client(&runtime, &gateway);
    let [(kept, kept_call), (left, left_call)] = [(); 2].map(|()| {
        let reply = sender.send_request(http2_stream(&gateway));
        let mut call = gate.next();
        call.begin(&token("one"));
        (runtime.block_on(reply).unwrap(), call)
    });
    drop(left);
    assert!(left_call.is_dropped_by_gateway());
    kept_call.finish();
    assert_eq!(kept.version(), http::Version::HTTP_2);
    let body = runtime.block_on(kept.into_body().collect()).unwrap().to_bytes();
    assert_eq!(body, token("one") + FINISH + DONE);
    assert_eq!(gateway.column("outcome", 2), json!(["ok", "cancelled"]));
}

#[test]
fn an_http2_stream_that_is_not_read_loses_its_slot_to_the_next_on_its_connection() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "backends.a.slots = 1\nlimits.client_timeout = '2s'");
    let (gate, runtime) = (Gate::on(&mocks), Runtime::new().unwrap());
    let mut sender = http2_client(&runtime, &gateway);
    let (unread, mut call) = (sender.send_request(http2_stream(&gateway)), gate.next());
    call.begin(ROLE);
    let event = token(&"x".repeat(100_000));
    std::thread::spawn(move || (0..2000).all(|_| call.send(&event)));
    let next = sender.send_request(http2_stream(&gateway));
    gate.next().ok();
    let [next, unread] = [next, unread].map(|reply| {
        let body = runtime.block_on(async { reply.await?.into_body().collect().await });
        String::from_utf8(body.unwrap().to_bytes().into()).unwrap()
    });
    assert_eq!(next, token("Hi") + FINISH + DONE);
    assert_has(unread.trim_end().rsplit("\n\n").next().unwrap(), "request_timeout");
    assert_eq!(gateway.column("outcome", 2), json!(["cancelled", "ok"]));
}

/// Terminates TLS in front of `plain`. Returns the address and the certificate.
async fn tls_front(plain: SocketAddr) -> (SocketAddr, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    #[expect(deprecated, reason = "ring builds with a C compiler alone")]
    let config = ServerConfig::builder().with_no_client_auth();
    let config = config.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                let mut outer = handshake.await?;
                tokio::io::copy_bidirectional(&mut outer, &mut TcpStream::connect(plain).await?)
                    .await
            });
        }
    });
    (address, made.cert.pem())
}

#[test]
fn an_https_backend_is_used_only_if_its_certificate_is_trusted() {
    let (mock, runtime) = (Mock::new("a", Face::Generic), Runtime::new().unwrap());
    let (trusted, certificate) = runtime.block_on(tls_front(mock.address));
    let (stranger, _) = runtime.block_on(tls_front(mock.address));
    let sandbox = Sandbox::new().env("SSL_CERT_FILE", "roots.pem");
    sandbox.write("roots.pem", &certificate);
    let command = format!("serve --backend https://{trusted}/v1 --backend https://{stranger}");
    let gateway = Gateway::launch(sandbox, &command);
    gateway.wait_for_metric("backend_up", 1);
    assert_has(&gateway.process.wait_for("backend is down"), "certificate");
    for request in [chat("Hi"), stream("Hi"), chat("Hello")] {
        assert_eq!(gateway.call(&request).served_by(), trusted.to_string());
    }
}

#[test]
fn connections_are_reused_on_both_sides() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let mut client = Client::connect(gateway.api);
    for request in [chat("Hi"), stream("Hi")].iter().cycle().take(40) {
        client = client.send(request);
        client.finish().served_by();
    }
    // A probe may have the only idle connection just when a request wants it.
    let opened = mocks[0].seen().iter().map(|seen| seen.connection + 1).max().unwrap();
    assert!(opened < 10, "{opened} connections");
}

/// Breaks the next request that comes on a pooled connection. Returns how often the backend got that
/// request, and the client's status.
fn break_pooled(gateway: &Gateway, mock: &Mock, break_it: fn(Call)) -> (usize, u16) {
    loop {
        let gate = Gate::on(std::slice::from_ref(mock));
        let (before, mut client) = (mock.posts().len(), gateway.open(&chat("Hi")));
        let call = gate.next();
        mock.answer(Call::ok);
        if mock.seen().iter().filter(|it| it.connection == call.seen.connection).count() > 1 {
            break_it(call);
            let status = client.finish().status;
            return (mock.posts().len() - before, status);
        }
        call.ok();
        client.finish().served_by();
    }
}

#[test]
fn a_stale_socket_is_retried_on_the_same_backend_and_is_no_failure() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits.max_attempts = 1");
    for break_it in [Call::hang_up, Call::reset] {
        // On a slow machine the break may come too late to pass for a stale socket.
        wait_until("it is sent again", || {
            let failed = gateway.metric("failed_attempts_total");
            break_pooled(&gateway, &mocks[0], break_it) == (2, 200)
                && gateway.metric("failed_attempts_total") == failed
        });
    }
}

#[test]
fn a_request_that_a_backend_has_worked_on_is_not_sent_again_past_max_attempts() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits.max_attempts = 1");
    let after_work = |call: Call| {
        pause(600);
        call.reset();
    };
    assert_eq!(break_pooled(&gateway, &mocks[0], after_work), (1, 502));
}

#[test]
fn a_backend_under_a_path_is_probed_and_called_there() {
    let mock = Mock::new("a", Face::Generic);
    mock.page("/llm/v1/models", 200, json!({"data": [{"id": MODEL}]}));
    let gateway = Gateway::over(&[], &format!("backends.a.url = \"{}/llm/v1/\"", mock.url()));
    gateway.call(&chat("Hi")).served_by();
    assert!(mock.seen().iter().all(|seen| seen.path().starts_with("/llm/")));
    assert_eq!(mock.hits("/llm/v1/chat/completions"), 1);
}

#[test]
fn a_client_that_never_finishes_its_headers_is_dropped() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Setup::new(&mocks, "limits.client_timeout = \"300ms\"").start_without_waiting();
    let starts = ["", "P", "POST /v1/completions HTTP/1.1\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"];
    let clients = starts.map(|start| {
        let mut client = Client::connect(gateway.api);
        client.write(start);
        (start, client)
    });
    for (start, mut client) in clients {
        assert!(client.is_dropped_by_server(), "{start:?}");
    }
}

/// Nagle's algorithm would hold a token for 40 ms, until the last one was acknowledged.
#[tokio::test]
async fn an_accepted_socket_sends_without_delay() {
    let listener = tailwise_gateway::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let _client = Client::connect(listener.local_addr().unwrap());
    assert!(listener.accept().await.unwrap().0.nodelay().unwrap());
}
