//! Files, errors and keys stay with those whom they belong to, and no command spoils another's.

use crate::support::*;

const QUICK: &str = "--concurrency 1 --requests 1 --repeats 1 --warm-up 0 --input 4 --output 1";

#[test]
fn only_the_gateways_user_can_read_a_new_or_a_released_data_folder() {
    let mocks = Mock::fleet(["a", "b"]);
    for sandbox in [Sandbox::new(), Sandbox::released()] {
        let config = format!("tenants.t.keys = ['k']\n{A_B}");
        let setup =
            Setup { sandbox: sandbox.after("umask 000"), flags: "", ..Setup::new(&mocks, &config) };
        let gateway = setup.start();
        (0..5).for_each(|it| _ = gateway.call(&turn(it).key("k")).served_by());
        let gateway = gateway.restarted();
        let names = gateway.sandbox.list("tailwise-data");
        for name in ["admin.token", "journal.db", "journal.db-wal", "learnt.json", "state.db"] {
            assert!(names.contains(&name.into()), "{name}");
            assert_eq!(gateway.sandbox.mode(&format!("tailwise-data/{name}")), 0o600, "{name}");
        }
        assert_eq!(gateway.sandbox.mode("tailwise-data"), 0o700);
    }
}

#[test]
fn a_groups_access_and_a_folder_with_other_files_are_left_as_they_are() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::released());
    sandbox.write("tailwise-data/notes.txt", "");
    sandbox.chmod(JOURNAL, 0o640);
    let sandbox = sandbox.serve(&mocks, "").killed();
    let modes = ["tailwise-data", JOURNAL, "tailwise-data/learnt.json"].map(|it| sandbox.mode(it));
    assert_eq!(modes, [0o755, 0o640, 0o600]);
}

#[test]
fn no_error_repeats_a_secret_that_was_put_in_the_wrong_place() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    for line in [
        "cluster = 'redis://:quokka@cache:6379'",
        "cluster.redis = ['redis://:quokka@cache']",
        "cluster = { redis = 'redis://cache', tls = 'quokka' }",
        "tracing = { otlp = 'http://collector', headers = 'authorization=Bearer quokka' }",
        "tracing = { otlp = 'http://collector', headers = ['quokka'] }",
        "tracing = 'https://user:quokka@collector'",
        "admin = 'quokka'",
        "admin = 4815162342",
        "auth = 'Bearer quokka'",
        "listen = 'user:quokka@localhost:1'",
        "backends.b = 'https://user:quokka@gpu'",
        "backends.a.api_key = 'env:sk-quokka'",
        "backends.a.tls = 'quokka'",
        "allowed_origins = ['https://user:quokka@app/path']",
        "models.m.tokenizer = 'https://user:a/quokka@hub/tokenizer.json'",
        "tenants.t = 'quokka'",
    ] {
        gateway.sandbox.write("tailwise.toml", &config_for(&mocks, line));
        let said = [
            gateway.sandbox.run("check --offline --config tailwise.toml", 1),
            gateway.call_admin(&Request::post("/api/reload", "")).body,
            gateway.admin_json("/api/config").to_string(),
        ];
        for text in said {
            assert!(
                text.contains("line 2") && !text.contains("quokka") && !text.contains("4815162342"),
                "{text}"
            );
        }
    }
    for flags in ["serve --backend http://user:quokka@gpu", "serve http://user:quokka@gpu"] {
        assert!(!gateway.sandbox.run(flags, 2).contains("quokka"));
    }
    let mut gateway = gateway;
    gateway.process.terminate();
    assert!(!gateway.process.output().contains("quokka"));
}

#[test]
fn bench_sends_each_key_to_its_own_target_alone() {
    let (mocks, sandbox) =
        (Mock::fleet(["a", "b", "c"]), Sandbox::new().env("A", "one").env("C", "two"));
    let urls: String = mocks.iter().map(|it| format!("--url {}={} ", it.name, it.url())).collect();
    for vague in ["A", "d=A"] {
        let refused = sandbox.run(&format!("bench {urls} {QUICK} --api-key-env {vague}"), 1);
        assert_has(&refused, "write --api-key-env NAME=VARIABLE");
    }
    assert!(mocks.iter().all(|it| it.seen().is_empty()) && sandbox.list("").is_empty());
    sandbox.run(&format!("bench {urls} {QUICK} --api-key-env a=A --api-key-env c=C"), 0);
    for (mock, key) in mocks.iter().zip([Some("Bearer one"), None, Some("Bearer two")]) {
        assert!(!mock.posts().is_empty());
        assert!(mock.seen().iter().all(|it| it.head.header("authorization") == key));
    }
}

#[test]
fn benchmarks_that_start_together_keep_their_own_results() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    let exit_codes = |flags: &str| {
        let command = format!("bench --url {} {QUICK} {flags}", mocks[0].url());
        let mut codes =
            [(); 4].map(|()| sandbox.spawn(&command)).map(|mut it| it.exit_code().unwrap());
        codes.sort();
        codes
    };
    assert_eq!([exit_codes(""), exit_codes("--out one.json")], [[0; 4], [0, 1, 1, 1]]);
    sandbox.run(&format!("bench --url {} --api-key-env ABSENT", mocks[0].url()), 1);
    let results = sandbox.list("");
    assert_eq!(results.len(), 5, "{results:?}");
    sandbox.run(&format!("bench compare {}", results.join(" ")), 0);
}

#[test]
fn the_demo_keeps_to_a_temporary_folder_and_deletes_nothing_in_one_that_is_named() {
    let mut sandbox = Sandbox::with_records(&Mock::fleet(["a"]), 5);
    sandbox.sql(&format!("UPDATE requests SET arrived_at_us = arrived_at_us - {}", 60 * DAY_US));
    let temporary = sandbox.path("tmp");
    std::fs::create_dir(&temporary).unwrap();
    sandbox = sandbox.env("TMPDIR", temporary.display());
    for (command, is_named) in [("demo", false), ("demo --data-dir tailwise-data", true)] {
        let mut demo = Gateway::launch(sandbox, command);
        assert_eq!(demo.process.wait_for("Dashboard:").contains("#token="), !is_named);
        wait_until("it has written", || demo.metric("journal_records_total") > 0.0);
        assert_eq!(demo.sandbox.list("tmp").is_empty(), is_named);
        demo.process.terminate();
        assert_eq!(demo.report("--until 30d")["total"]["requests"], 5);
        assert_eq!(demo.report("--since 30d")["total"]["requests"] != 0, is_named);
        assert!(demo.sandbox.list("tmp").is_empty());
        sandbox = demo.sandbox;
    }
}
