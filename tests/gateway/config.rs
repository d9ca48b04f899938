use crate::support::*;

const CHECK: &str = "check --offline --config tailwise.toml";

#[test]
fn every_example_loads_as_saved_on_unix_or_windows() {
    let sandbox = Sandbox::new().env("TAILWISE_ADMIN_TOKEN", "a").env("VLLM_KEY", "b");
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap();
    let examples: Vec<_> =
        files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert!(!examples.is_empty());
    for text in examples {
        sandbox.write("tailwise.toml", &text);
        let output = sandbox.run(CHECK, 0);
        sandbox.write("tailwise.toml", &format!("\u{feff}{}", text.replace('\n', "\r\n")));
        assert_eq!(sandbox.run(CHECK, 0), output);
    }
}

#[test]
fn a_bad_file_gets_the_line_the_key_and_the_fix() {
    let sandbox = Sandbox::new();
    let long_label = format!("backends.a.labels.note = \"{}\"", "x".repeat(2000));
    for (line, key, fix) in [
        ("backends.a.slot = 1", "backends.a.slot", "write slots"),
        ("slo.ttft = 2", "slo.ttft", "\"2s\""),
        ("listen = \"0.0.0.0:8099\"", "listen", "auth = \"none\""),
        ("admin.listen = \"0.0.0.0:8098\"", "admin.listen", "token"),
        ("backends.a.api_key = \"env:UNSET\"", "backends.a.api_key", "not set"),
        ("models.m.backends.b = \"m\"", "models.m.backends.b", "no such backend"),
        ("slo.ttft =\u{a0}\"2s\"", "slo.ttft", "has \\u{a0}; retype"),
        ("slo.ttft = “2s”", "slo.ttft", "retype its spaces and quotes"),
        (&long_label, "backends.a.labels", "shorten"),
    ] {
        sandbox
            .write("tailwise.toml", &format!("backends.a.url = \"http://127.0.0.1:1\"\n{line}\n"));
        let output = sandbox.run(CHECK, 1);
        assert_has(&output, &format!("tailwise.toml, line 2: {key}: "));
        assert_has(&output, fix);
    }
}

#[test]
fn flags_beat_the_file_and_a_model_beats_the_defaults() {
    let mocks = Mock::fleet(["a"]);
    let config = "data_dir = \"elsewhere\"\nslo = { ttft = \"1s\", tpot = \"1s\", e2e = \"1s\" }\n\
                  models.smollm2.slo = { ttft = \"3s\", tpot = \"12.5ms\" }";
    let flags = "--slo ttft=5s --data-dir tailwise-data --threads 1";
    let gateway = Setup { flags, ..Setup::new(&mocks, config) }.start();
    gateway.call(&stream("Hi")).served_by();
    let record = &gateway.records(1)[0];
    assert_eq!(
        ["slo_ttft_us", "slo_tpot_us", "slo_e2e_us"].map(|it| &record[it]),
        [5_000_000, 12_500, 1_000_000]
    );
    assert!(!gateway.sandbox.path("elsewhere").exists());
}

#[test]
fn paths_are_relative_to_the_file() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    sandbox.write(
        "etc/tailwise.toml",
        &config_for(&mocks, "data_dir = \"data\"\nadmin.token = \"file:token\""),
    );
    sandbox.write("etc/token", "t0ken");
    let gateway = Gateway::launch(sandbox, "serve --config etc/tailwise.toml");
    assert!(gateway.sandbox.path("etc/data/journal.db").exists());
}
