//! Backends that a watched file lists.

use crate::support::*;

const POOL: &str = "backends.pool = { discover = 'file:members.txt', slots = 3 }\n";

fn start(members: &str, more: &str) -> Gateway {
    let config = format!("{POOL}{more}");
    let setup = Setup::new(&[], &config);
    setup.sandbox.write("members.txt", members);
    setup.start()
}

fn member(mock: &Mock) -> String {
    format!("pool/{}", mock.address)
}

fn list_only(gateway: &Gateway, mock: &Mock) {
    gateway.sandbox.write("members.txt", &mock.url());
    gateway.wait_for_metric(&format!("backend_up backend={}", member(mock)), 1);
}

#[test]
fn members_come_and_go_without_dropping_a_stream() {
    let mocks = Mock::fleet(["a", "b"]);
    let [a, b] = &mocks;
    let gateway = start(&format!("\u{feff}\r\n# GPUs\r {0}/v1 # old\r{0}", a.url()), "");
    assert_eq!(gateway.metric("backend_slots"), 3.0);
    let gate = Gate::on(&mocks[..1]);
    let mut client = gateway.open(&stream("Hi"));
    let mut call = gate.next();
    call.begin(&token("one"));

    list_only(&gateway, b);
    assert_eq!(gateway.call(&chat("Hi")).served_by(), member(b));
    call.finish();
    assert_eq!(client.finish().served_by(), member(a));
}

#[test]
fn a_bad_line_keeps_the_members_and_an_empty_file_has_none() {
    let [a] = Mock::fleet(["a"]);
    let gateway = start(&a.url(), "");
    gateway.sandbox.write("members.txt", "\ngpu7:8000\n");
    gateway.process.wait_for("line 2: write a URL");
    assert_eq!(gateway.call(&chat("Hi")).served_by(), member(&a));

    let path = format!("/api/backends/{}", member(&a).replace('/', "%2F"));
    assert_has(&gateway.call_admin(&Request::new("DELETE", &path)).body, "discovers it");

    gateway.sandbox.write("members.txt", "");
    gateway.wait_for_metric("backend_up", 0);
    gateway.call(&chat("Hi")).assert_error(503, "no_backend");
}

#[test]
fn an_arm_follows_its_members_within_one_epoch() {
    let [a, b, c] = Mock::fleet(["a", "b", "c"]);
    let more = format!(
        "backends.c.url = '{}'\n[experiments.x]\nmodel = '{MODEL}'\ncontrol = 'old'\n\
         arms.old = {{ backends = ['c'], share = 0.5 }}\n\
         arms.new = {{ backends = ['pool'], share = 0.5 }}",
        c.url()
    );
    let gateway = start(&a.url(), &more);
    let before = gateway.routes(0..20);
    list_only(&gateway, &b);
    let expected: Vec<_> = before.iter().map(|it| it.replace(&member(&a), &member(&b))).collect();
    assert_ne!(expected, before);
    assert_eq!(gateway.routes(0..20), expected);
    assert_eq!(gateway.column("epoch", 40), json!(vec![1; 40]));
}
