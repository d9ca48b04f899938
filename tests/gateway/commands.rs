use crate::support::*;

#[test]
fn the_demo_says_it_is_emulated_and_its_curl_line_works() {
    let mut demo = Gateway::launch(Sandbox::new(), "demo");
    demo.process.wait_for("The engines are emulated");
    let curl = demo.process.wait_for(&format!("curl -N http://{}{CHAT}", demo.api));
    let body = curl.split_once("-d ").unwrap().1.trim_matches('\'');
    assert!(demo.call(&Request::post(CHAT, body)).served_by().starts_with("emulated-"));
    demo.process.wait_for("emulated, last minute");
    wait_until("its own traffic is served", || demo.metric("requests_total outcome=ok") > 1.0);
    assert_eq!(demo.metric("requests_total outcome=error"), 0.0);
    demo.process.terminate();
}

#[test]
fn emulate_prints_the_serve_line_for_its_engines() {
    let sandbox = Sandbox::new();
    let flags =
        "--listen 127.0.0.1:0 --model smollm2 --speed 50 --profile vllm-4090 --profile ollama-l40s";
    let mut engines = sandbox.spawn(&format!("emulate {flags}"));
    let backends = engines.wait_for("tailwise serve ");
    let gateway = Gateway::launch(Sandbox::new(), &format!("serve {backends}"));
    gateway.wait_for_metric("backend_up", 2);
    assert_has(&backends, &gateway.call(&chat("Hi")).served_by());
    engines.terminate();
}

#[test]
fn mistakes_end_in_a_message_and_an_exit_code() {
    let (sandbox, [mock]) = (Sandbox::new(), Mock::fleet(["a"]));
    let serve = format!("serve --backend {} --admin-listen 127.0.0.1:0", mock.url());
    std::fs::create_dir_all(sandbox.path("foreign/journal.db")).unwrap();
    for (command, code, message) in [
        ("serve", 2, "--backend"),
        ("serve --backend gpu1:8000", 2, "http://"),
        ("serve --config missing.toml", 1, "missing.toml"),
        (&format!("{serve} --slo ttft=2"), 2, "unit"),
        (&format!("{serve} --listen {}", mock.address), 1, "cannot listen"),
        (&format!("{serve} --listen 127.0.0.1:0 --data-dir foreign"), 1, "journal.db"),
        ("report", 1, "tailwise-data"),
        ("report --by gpu", 2, "backend"),
    ] {
        assert_has(&sandbox.run(command, code), message);
    }
}
