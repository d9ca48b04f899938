//! Upgrades without a gap, and what outlasts a restart.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Signal, kill_process};
use socket2::{Domain, Socket, Type};

use crate::support::*;

const SERVE: &str = "serve --config tailwise.toml --policy least-requests";

fn closes(reply: &Reply) -> bool {
    reply.head.header("connection") == Some("close")
}

fn try_upgrade(gateway: &Gateway) -> Reply {
    gateway.call_admin(&Request::post("/api/upgrade", ""))
}

fn restart(gateway: Gateway) -> Gateway {
    let Gateway { process, sandbox, .. } = gateway;
    drop(process);
    let gateway = Gateway::launch(sandbox, SERVE);
    gateway.wait_for_fleet();
    gateway
}

#[test]
fn upgrades_under_load_fail_no_request_and_lose_no_record() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = Gateway::over(&mocks, "");
    let (api, is_over, served) = (gateway.api, AtomicBool::new(false), AtomicUsize::new(0));
    let send = |keeps_alive: bool| {
        let mut client = Client::connect(api);
        while !is_over.load(Relaxed) {
            client = client.send(&stream("Hi"));
            let reply = client.finish();
            reply.served_by();
            served.fetch_add(1, Relaxed);
            if closes(&reply) || !keeps_alive {
                client = Client::connect(api);
            }
            pause(5);
        }
    };
    std::thread::scope(|scope| {
        for keeps_alive in [true, true, false] {
            scope.spawn(move || send(keeps_alive));
        }
        let upgrades = scope.spawn(|| {
            for _ in 0..3 {
                gateway.upgrade();
                let before = served.load(Relaxed);
                wait_until("the new process has served", || served.load(Relaxed) > before + 10);
            }
        });
        let outcome = upgrades.join();
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
    assert_eq!(gateway.process.exit_code(), Some(0));
    assert!(gateway.records(served.into_inner()).iter().all(|record| record["outcome"] == "ok"));
}

#[test]
fn the_old_process_finishes_its_stream_and_answers_an_idle_connection_once_more() {
    let mocks = Mock::fleet(["a"]);
    let (mut gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let (mut running, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    mocks[0].answer(Call::ok);
    let mut idle = gateway.open(&chat("Hi"));
    assert!(!closes(&idle.finish()));

    gateway.process.signal(Signal::USR2);
    gateway.process.wait_for("has taken over");
    assert!(!closes(&gateway.call(&chat("Hi"))));
    assert_eq!(gateway.call(&Request::get("/ready")).status, 200);
    call.finish();
    running.finish().served_by();
    drop(running);
    let last = idle.send(&chat("Hi")).finish();
    assert!(last.served_by() == "a" && closes(&last));
    assert_eq!(gateway.process.exit_code(), Some(0));

    let second = format!("{SERVE} --listen {} --admin-listen 127.0.0.1:0", gateway.api);
    assert_has(&gateway.sandbox.run(&second, 1), &format!("cannot listen on {}", gateway.api));
    assert_eq!(gateway.column("outcome", 4), json!(["ok", "ok", "ok", "ok"]));
}

#[test]
fn a_backend_is_not_drained_while_an_older_process_streams_from_it() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let (mut running, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    gateway.upgrade();
    gateway.upgrade();
    let drained = gateway.call_admin(&Request::post("/api/backends/a/drain", "")).json();
    assert_eq!(json!([drained["state"], drained["in_flight"]]), json!(["draining", 1]));
    call.finish();
    running.finish().served_by();
    wait_until("it is drained", || gateway.admin_json("/api/backends/a")["state"] == "drained");
}

#[test]
fn older_processes_close_their_idle_connections_once_their_rules_are_out_of_date() {
    for change in ["drain", "revocation", "revocation with the upgrade"] {
        let mocks = Mock::fleet(["a"]);
        let gateway = Gateway::over(&mocks, "tenants.t.keys = ['k']");
        let mut idle = gateway.open(&chat("Hi").key("k"));
        idle.finish().served_by();
        let gate = Gate::on(&mocks);
        let (mut running, mut call) = (gateway.open(&stream("Hi").key("k")), gate.next());
        call.begin(&token("one"));
        let revoked = config_for(&mocks, "tenants.t.keys = ['new']");
        if change == "revocation with the upgrade" {
            gateway.sandbox.write("tailwise.toml", &revoked);
        }
        gateway.upgrade();
        gateway.upgrade();
        match change {
            "drain" => _ = gateway.call_admin(&Request::post("/api/backends/a/drain", "")),
            "revocation" => gateway.reload(&revoked),
            // The old process may have noticed the file in time, and then has the same rules.
            _ if gateway.process.output().contains("config reloaded") => continue,
            _ => {}
        }
        assert!(idle.is_dropped_by_server(), "{change}");
        call.finish();
        running.finish().served_by();
    }
}

#[test]
fn the_upgrade_command_names_what_is_wrong_with_the_config_first() {
    let sandbox = Sandbox::new();
    sandbox.write("tailwise.toml", "no_such_key = 1");
    let output = sandbox.run("admin upgrade --config tailwise.toml", 1);
    assert!(output.find("no_such_key").unwrap() < output.find("--url").unwrap(), "{output}");
}

#[test]
fn an_http2_connection_is_sent_away_and_its_stream_finishes() {
    let mocks = Mock::fleet(["a"]);
    let (mut gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let socket =
        TokioIo::new(runtime.block_on(tokio::net::TcpStream::connect(gateway.api)).unwrap());
    let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket);
    let (mut sender, connection) = runtime.block_on(handshake).unwrap();
    runtime.spawn(connection);
    let request = http::Request::post(format!("http://{}{CHAT}", gateway.api));
    let reply = sender.send_request(request.body(Full::<Bytes>::from(stream("Hi").body)).unwrap());
    let mut call = gate.next();
    call.begin(&token("one"));

    gateway.upgrade();
    call.finish();
    let body = runtime.block_on(async { reply.await?.into_body().collect().await }).unwrap();
    assert_eq!(body.to_bytes(), token("one") + FINISH + DONE);
    // The client has not hung up, and its idle timeout is over a minute.
    assert_eq!(gateway.process.exit_code(), Some(0));
    drop(sender);
}

#[test]
fn a_config_or_a_binary_that_cannot_start_leaves_the_old_process_serving() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    let (binary, link) = (env!("CARGO_BIN_EXE_tailwise"), sandbox.path("current"));
    sandbox.write("tailwise.toml", &config_for(&mocks, ""));
    sandbox.write("crashes", "#!/bin/sh\nexit 3\n");
    std::fs::set_permissions(sandbox.path("crashes"), PermissionsExt::from_mode(0o755)).unwrap();
    symlink(binary, &link).unwrap();
    let gateway = Gateway::launch(sandbox.program(&link), SERVE);
    gateway.wait_for_fleet();

    for (program, more, cause) in [
        (binary, "no_such_key = 1", "no_such_key"),
        ("crashes", "", "ended before it was ready"),
        ("missing", "", "cannot run"),
    ] {
        gateway.sandbox.write("tailwise.toml", &config_for(&mocks, more));
        std::fs::remove_file(&link).and_then(|()| symlink(program, &link)).unwrap();
        let reply = try_upgrade(&gateway);
        reply.assert_error(400, "invalid_request");
        assert_has(&reply.body, cause);
        assert!(!closes(&gateway.call(&chat("Hi"))));
    }
    std::fs::remove_file(&link).and_then(|()| symlink(binary, &link)).unwrap();
    assert_eq!(gateway.call_admin(&Request::post("/api/backends/a/drain", "")).status, 200);
    let output = gateway.sandbox.run(&format!("admin upgrade --url http://{}", gateway.admin), 0);
    assert_has(&output, "pid");
    gateway.process.wait_for("has taken over");
    assert_eq!(gateway.admin_json("/api/backends/a")["state"], "drained");
}

#[test]
fn slots_and_caps_count_the_requests_of_every_older_process() {
    for (limit, queue) in [
        ("backends.a.slots = 1", "queued_requests"),
        ("tenants.t.max_concurrency = 1", "tenant_queued_requests"),
    ] {
        let mocks = Mock::fleet(["a"]);
        let gateway = Gateway::over(&mocks, &format!("tenants.t.keys = ['k']\n{limit}"));
        let (gate, request) = (Gate::on(&mocks), |text| chat(text).key("k"));
        let (mut first, call) = (gateway.open(&request("first")), gate.next());
        let mut second = gateway.open(&request("second"));
        gateway.wait_for_metric(queue, 1);
        gateway.upgrade();
        gateway.upgrade();
        let mut third = gateway.open(&request("third"));
        gateway.wait_for_metric(queue, 1);
        assert!(gate.is_empty());

        call.ok();
        for text in ["second", "third"] {
            let call = gate.next();
            assert_has(&call.seen.body, text);
            assert!(gate.is_empty());
            call.ok();
        }
        assert_eq!([&mut first, &mut second, &mut third].map(|it| it.finish().status), [200; 3]);
    }
}

/// One request uses up the limit of `r`, and one costly reply that of `t`.
const LIMITED: &str = "tenants.r = { keys = ['r'], requests_per_minute = 1 }
    tenants.t = { keys = ['t'], tokens_per_minute = 1000 }
    tenants.u.keys = ['u']";
const COSTLY: &str = r#"{"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":9000}}"#;

fn keep_response(call: Call) {
    call.reply(200, &capture("vllm/responses.json").replace("resp_bae037e920f7ab95", "kept"));
}

#[track_caller]
fn assert_remembers(gateway: &Gateway, mocks: &[Mock], home: &str) {
    mocks.iter().for_each(|mock| mock.answer(keep_response));
    for key in ["r", "t"] {
        gateway.call(&chat("Hi").key(key)).assert_error(429, "rate_limit_exceeded");
    }
    let going_on = response("And?").with("previous_response_id", "kept");
    assert_eq!(gateway.call(&going_on.key("u")).served_by(), home);
}

#[test]
fn spent_limits_and_stored_responses_outlast_a_stop_a_kill_and_an_upgrade() {
    for end in ["stop", "kill", "upgrade"] {
        let mocks = Mock::fleet(["a", "b"]);
        let (mut gateway, gate) = (Gateway::over(&mocks, LIMITED), Gate::on(&mocks));
        let send = |request: Request, answer: fn(Call)| {
            let mut client = gateway.open(&request);
            answer(gate.next());
            client.finish().served_by()
        };
        send(chat("Hi").key("r"), Call::ok);
        send(chat("Hi").key("t"), |call| call.reply(200, COSTLY));
        gateway.records(2);
        let home = send(response("Hi").key("u"), keep_response);
        match end {
            "stop" => gateway.process.terminate(),
            "kill" => wait_until("it is saved", || saved_responses(&gateway) == Ok(1)),
            _ => {
                let new = gateway.upgrade();
                assert_remembers(&gateway, &mocks, &home);
                kill_process(new, Signal::TERM).unwrap();
                gateway.process.wait_for_successors();
            }
        }
        assert_remembers(&restart(gateway), &mocks, &home);
    }
}

fn saved_responses(gateway: &Gateway) -> rusqlite::Result<u32> {
    let path = gateway.sandbox.path("tailwise-data/checkpoint.db");
    rusqlite::Connection::open_with_flags(path, rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY)?
        .query_row("SELECT count(*) FROM responses", [], |row| row.get(0))
}

#[test]
fn what_the_old_process_finishes_after_an_upgrade_counts_in_the_new() {
    let mocks = Mock::fleet(["a", "b"]);
    let (mut gateway, gate) = (Gateway::over(&mocks, LIMITED), Gate::on(&mocks));
    let mut idle = gateway.open(&Request::get("/health"));
    idle.finish();
    let [(mut costly, costly_call), (mut stored, stored_call)] =
        [chat("Hi").key("t"), response("Hi").key("u")].map(|it| (gateway.open(&it), gate.next()));
    gateway.upgrade();

    mocks.iter().for_each(|mock| mock.answer(Call::ok));
    idle.send(&chat("Hi").key("r")).finish().served_by();
    costly_call.reply(200, COSTLY);
    keep_response(stored_call);
    let [_, home] = [&mut costly, &mut stored].map(|client| client.finish().served_by());
    assert_eq!(gateway.process.exit_code(), Some(0));
    assert_remembers(&gateway, &mocks, &home);
}

#[test]
fn a_checkpoint_is_aged_and_a_damaged_one_is_set_aside() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = Gateway::over(&mocks, LIMITED);
    gateway.call(&chat("Hi").key("r")).served_by();
    gateway.process.terminate();
    let path = gateway.sandbox.path("tailwise-data/checkpoint.db");
    let a_minute_passes = "UPDATE rates SET saved_at_ms = saved_at_ms - 60000";
    assert_eq!(rusqlite::Connection::open(&path).unwrap().execute(a_minute_passes, []), Ok(1));
    let mut gateway = restart(gateway);
    gateway.call(&chat("Hi").key("r")).served_by();
    gateway.process.terminate();

    std::fs::write(&path, "junk".repeat(1000)).unwrap();
    let gateway = restart(gateway);
    gateway.process.wait_for("the checkpoint is damaged");
    gateway.call(&chat("Hi").key("r")).served_by();
    assert!(path.with_added_extension("damaged").exists());
}

#[test]
fn systemd_hears_of_readiness_of_the_new_process_and_of_a_stop_that_waits_for_the_old() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new().env("NOTIFY_SOCKET", "notify"));
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let heard = || {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let (mut gateway, gate) =
        (Setup { sandbox, ..Setup::new(&mocks, "") }.start(), Gate::on(&mocks));
    assert_eq!(heard(), "READY=1");
    let (mut running, call) = (gateway.open(&chat("Hi")), gate.next());
    let _idle = Client::connect(gateway.api);
    let new = gateway.upgrade();
    assert_eq!(heard(), format!("MAINPID={}", new.as_raw_pid()));

    kill_process(new, Signal::TERM).unwrap();
    assert_eq!(heard(), "STOPPING=1");
    wait_until("both drain", || gateway.process.output().matches("draining").count() == 2);
    assert!(!has_ended(new));
    call.ok();
    running.finish().served_by();
    assert_eq!(gateway.process.exit_code(), Some(0));
    gateway.process.wait_for_successors();
}

/// Far more than the sockets between them hold.
const LARGE_BYTES: usize = 12 << 20;

/// Returns a client that has had the first byte of a large reply.
fn fetch_large(gateway: &Gateway, mock: &Mock) -> TcpStream {
    let reply = format!(r#"{{"data":[],"padding":"{}"}}"#, "x".repeat(LARGE_BYTES));
    mock.answer(move |call| call.reply(200, &reply));
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(256 << 10).unwrap();
    socket.connect(&gateway.api.into()).unwrap();
    let (mut client, body) = (TcpStream::from(socket), embedding(json!("Hi")).body);
    let head = format!("POST /v1/embeddings HTTP/1.1\r\ncontent-length: {}\r\n\r\n", body.len());
    client.write_all((head + &body).as_bytes()).unwrap();
    client.read_exact(&mut [0]).unwrap();
    client
}

#[test]
fn sigterm_waits_for_a_large_reply_to_be_read() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = Gateway::over(&mocks, "");
    let client = fetch_large(&gateway, &mocks[0]);
    gateway.process.signal(Signal::TERM);
    assert_eq!(gateway.process.wait_for("draining"), " requests=1");
    assert!(std::io::read_to_string(client).unwrap().ends_with("xx\"}"));
    assert_eq!(gateway.process.exit_code(), Some(0));
    assert_eq!(gateway.column("outcome", 1), json!(["ok"]));
}

#[test]
fn a_large_reply_that_outlasts_the_drain_is_not_recorded_as_ok() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = Gateway::over(&mocks, "limits.drain_timeout = '50ms'");
    let _client = fetch_large(&gateway, &mocks[0]);
    gateway.process.terminate();
    assert_eq!(gateway.column("outcome", 1), json!(["error"]));
}

#[test]
fn a_client_that_leaves_after_stray_bytes_frees_its_engine() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    for stray in ["\r\n", "GET /health HTTP/1.1\r\n\r\n"] {
        let length = chat("Hi").body.len().to_string();
        let request =
            Request::post(CHAT, chat("Hi").body + stray).header("content-length", &length);
        let (client, call) = (gateway.open(&request), gate.next());
        drop(client);
        assert!(call.is_dropped_by_gateway(), "{stray:?}");
    }
    assert_eq!(gateway.column("outcome", 2), json!(["cancelled", "cancelled"]));
}
