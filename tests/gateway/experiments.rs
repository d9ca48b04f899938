use crate::support::*;

fn count(routes: &[String], route: &str) -> usize {
    routes.iter().filter(|it| *it == route).count()
}

fn kinds(report: &Value) -> Value {
    let kinds = report["findings"].as_array().unwrap().iter().map(|it| it["kind"].clone());
    // Every mock is on this machine.
    kinds.filter(|kind| kind != "same_host").collect()
}

#[test]
fn a_conversation_keeps_its_arm_across_turns_restarts_and_gateways() {
    let mocks = Mock::fleet(["a", "b", "spare"]);
    let gateway = Gateway::over(&mocks, A_B);
    let routes = gateway.routes(0..60);
    assert_eq!(count(&routes, "old/a") + count(&routes, "new/b"), 60);
    // Every release must give these, or an upgrade would move conversations.
    assert_eq!(routes[..12].iter().map(|it| &it[..1]).collect::<String>(), "onoononooooo");
    let gateway = gateway.restarted();
    assert_eq!(gateway.routes(0..60), routes);
    assert_eq!(Gateway::over(&mocks, A_B).routes(0..60), routes);
    assert_ne!(Gateway::over(&mocks, &format!("{A_B}salt = 'again'")).routes(0..60), routes);

    gateway.records(120);
    let report = experiment_report(&gateway, "");
    let (old, new) = (&report["arms"][0], &report["arms"][1]);
    let in_new = count(&routes, "new/b");
    assert_eq!(
        json!([
            report["epoch"],
            old["name"],
            new["conversations"],
            new["requests"],
            report["winner"]
        ]),
        json!([1, "old", in_new, 2 * in_new, null])
    );
    assert!(report["verdict"] == "undecided" && report["more_conversations"].as_u64() > Some(40));
    assert_eq!(gateway.report("--by arm")["groups"][0]["requests"], 2 * in_new);
}

#[test]
fn without_a_session_id_the_opening_names_the_conversation() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, A_B);
    let arms = |later_turns: usize| {
        let arm = |topic: usize| {
            let opening = json!({"role": "user", "content": words(topic, 5)});
            let later = [
                json!({"role": "assistant", "content": "A"}),
                json!({"role": "user", "content": "B"}),
            ];
            let messages =
                [opening].into_iter().chain(later.into_iter().cycle().take(2 * later_turns));
            gateway.call(&chat("").with("messages", messages.collect::<Value>())).arm().to_owned()
        };
        (0..20).map(arm).collect::<Vec<_>>()
    };
    assert!(arms(0) == arms(3) && (4..16).contains(&count(&arms(1), "new")));
    let prompt = |it| gateway.call(&completion(words(it, 5).into())).arm().to_owned();
    assert!((4..16).contains(&count(&(0..20).map(prompt).collect::<Vec<_>>(), "new")));
}

#[test]
fn a_slow_arm_loses_and_the_command_and_the_admin_api_agree() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[1].answer(|call| {
        pause(600);
        call.ok();
    });
    // With one slot, its concurrency does not depend on how busy this machine is.
    let labels = "backends.a.labels.quantization = 'Q4'\nbackends.b.labels.quantization = 'FP16'\n\
                  backends.a.slots = 1\nbackends.a.context = 4096\nbackends.b.context = 8192\n";
    let config = format!("{labels}{A_B}metric = 'ttft'\n");
    let gateway = Gateway::over(&mocks, &config);
    std::thread::scope(|scope| {
        let gateway = &gateway;
        (0..10).for_each(|it| _ = scope.spawn(move || gateway.routes(it * 24..it * 24 + 24)));
    });
    gateway.records(240);
    for unfair in [experiment_report(&gateway, ""), gateway.admin_json("/api/experiments/x")] {
        let standing = &unfair["arms"][1]["comparison"]["standing"];
        assert_eq!(
            json!([unfair["verdict"], unfair["winner"], unfair["unfair"], standing]),
            json!(["undecided", null, true, "undecided"])
        );
    }
    for format in ["table", "markdown", "html"] {
        let command = format!("experiment report x --config tailwise.toml --format {format}");
        let page = gateway.sandbox.run(&command, 0);
        assert!(page.contains("an unfair comparison") && !page.contains("old wins"), "{page}");
    }

    let meant = format!("{config}may_differ = ['quantization', 'context']");
    gateway.reload(&config_for(&mocks, &meant));
    let report = experiment_report(&gateway, "");
    assert_eq!(
        json!([report["verdict"], report["winner"], report["unfair"]]),
        json!(["winner", "old", false])
    );
    let slow = &report["arms"][1];
    assert!(slow["comparison"]["effect"]["low"].as_f64() > Some(0.0), "{slow}");
    assert!(slow["differences"]["ttft_ms.p50"]["estimate"].as_f64() > Some(0.0), "{slow}");
    for kind in ["unlike_concurrency", "unlike_quantization", "unlike_context"] {
        assert_has(&kinds(&report).to_string(), kind);
    }
    assert_eq!(gateway.admin_json("/api/experiments/x")["arms"], report["arms"]);
    let table = gateway.sandbox.run("experiment report x --config tailwise.toml", 0);
    for part in ["old wins on TTFT", "TTFT p99, ms", "old has Q4"] {
        assert_has(&table, part);
    }
}

#[test]
fn an_arm_that_is_down_loses_its_requests_and_its_users_notice_nothing() {
    for (down, served) in [(0, ["old/b", "new/b"]), (1, ["old/a", "new/a"])] {
        let mocks = [("a", 0), ("b", 1)].map(|(name, at)| (Mock::closed(name, Face::Generic), at));
        let mocks = mocks.map(|(mock, at)| {
            if at != down {
                mock.open();
            }
            mock
        });
        let gateway = Setup::new(&mocks, A_B).start_without_waiting();
        gateway.wait_for_metric("backend_up", 1);
        let routes = gateway.routes(0..80);
        assert!(served.iter().all(|it| count(&routes, it) > 20), "{routes:?}");
        gateway.records(80);
        let report = experiment_report(&gateway, "");
        let arm = &report["arms"][down];
        assert_eq!(json!([arm["failovers"], arm["slo_attainment"]]), json!([arm["requests"], 0.0]));
        assert_eq!(report["stopped"], json!([]));
        assert_eq!(gateway.report("")["total"]["errors"], 0);
        assert_eq!(
            json!(gateway.metric("experiment_requests_total result=failed_over") as u64),
            arm["requests"]
        );
    }
}

#[test]
fn a_prompt_too_long_for_its_arm_goes_to_another_and_one_too_long_for_all_is_told() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(
        &mocks,
        &format!("backends.a.context = 8000\nbackends.b.context = 500\n{A_B}"),
    );
    for session in 0..8 {
        let long = |count| chat(&words(0, count)).header("x-session-id", &session.to_string());
        assert_eq!(gateway.call(&long(2000)).served_by(), "a");
        gateway.call(&long(30_000)).assert_error(400, "context_length_exceeded");
    }
}

#[test]
fn a_failure_of_the_only_arm_that_fits_is_not_blamed_on_the_prompt() {
    let mocks = Mock::fleet(["a", "b"]);
    let config = format!("backends.a.context = 500\nbackends.b.context = 8000\n{A_B}");
    let gateway = Gateway::over(&mocks, &config);
    let long = |session: usize, count| {
        gateway.call(&chat(&words(0, count)).header("x-session-id", &session.to_string()))
    };
    for session in 0..8 {
        assert_has(&long(session, 30_000).json().to_string(), "is 8000 tokens");
    }
    mocks[1].answer(|call| call.reply(500, "{}"));
    long(0, 2000).assert_error(502, "backend_error");
    mocks[1].page("/v1/models", 503, "{}");
    gateway.wait_for_metric("backend_up backend=b", 0);
    mocks[1].answer(|call| call.reply(503, "{}"));
    assert!((0..8).all(|session| long(session, 2000).status == 503));
}

#[test]
fn an_opaque_request_goes_to_another_arm_while_the_control_is_down() {
    let mocks = [Mock::closed("a", Face::Generic), Mock::new("b", Face::Generic)];
    let gateway = Setup::new(&mocks, A_B).start_without_waiting();
    gateway.wait_for_metric("backend_up backend=b", 1);
    mocks[1].answer(|call| call.reply_with("x-tailwise-arm: inner\r\n", 200, "{}"));
    let reply = gateway.call(&Request::post("/v1/moderations", json!({"model": MODEL})));
    assert_eq!((&*reply.served_by(), reply.head.header("x-tailwise-arm")), ("b", None));
}

#[test]
fn other_tenants_get_the_control_and_the_backends_in_no_arm() {
    let mocks = Mock::fleet(["a", "b", "spare"]);
    let tenants = "tenants.qa.keys = ['q']\ntenants.prod.keys = ['p']\n";
    let gateway = Gateway::over(&mocks, &format!("{tenants}{A_B}tenants = ['qa']"));
    let backends = |key, has_arm| {
        let replies = (0..30).map(|it| gateway.call(&turn(it).key(key)));
        let replies =
            replies.inspect(|it| assert_eq!(it.head.header("x-tailwise-arm").is_some(), has_arm));
        json!(replies.map(|it| it.served_by()).collect::<std::collections::BTreeSet<_>>())
    };
    assert_eq!(
        [backends("q", true), backends("p", false)],
        [json!(["a", "b"]), json!(["a", "spare"])]
    );
}

#[test]
fn new_shares_start_an_epoch_and_move_few_conversations_and_other_changes_do_not() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, A_B);
    let before = gateway.routes(0..40);
    gateway.reload(&config_for(&mocks, &format!("slo.ttft = '9s'\n{A_B}guardrail = 0.2")));
    assert_eq!(experiment_report(&gateway, "")["epoch"], 1);
    gateway.reload(&config_for(&mocks, &A_B.replacen("0.5", "0.2", 1).replacen("0.5", "0.8", 1)));
    let after = gateway.routes(0..20);
    assert!(before.iter().zip(&after).all(|(before, after)| before == "old/a" || after == "new/b"));
    assert!(count(&after, "new/b") > count(&before[..20], "new/b"));
    gateway.records(60);
    for (flags, epoch, requests, found) in
        [("", 2, 20, json!(["unlike_load"])), ("--epoch 1", 1, 40, json!([]))]
    {
        let report = experiment_report(&gateway, flags);
        let seen = requests_in(&report);
        assert_eq!(json!([report["epoch"], seen, kinds(&report)]), json!([epoch, requests, found]));
    }
    let refused =
        |rest| gateway.sandbox.run(&format!("experiment report --config tailwise.toml {rest}"), 1);
    assert_has(&refused("x --epoch 7"), "1 to 2");
    assert_has(&refused("y"), "has [\"x\"]");
    assert_has(&refused("x --data-dir elsewhere"), "has not run in elsewhere");
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(experiment_report(&gateway, "")["epoch"], 2);
    gateway.reload(&config_for(&mocks, &A_B.replace("arms.new", "arms.newer")));
    assert_eq!(json!(kinds(&experiment_report(&gateway, "--epoch 1"))), json!(["other_design"]));
}

#[test]
fn a_request_queued_in_an_arm_outlives_its_experiment() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &format!("backends.b.slots = 1\n{A_B}"));
    let (_gate, call, [mut running, mut queued]) = gateway.queue_in_new_arm(&mocks[1..]);
    gateway.reload(&config_for(&mocks, "backends.b.slots = 1"));
    assert_eq!(queued.finish().served_by(), "a");
    call.ok();
    assert_eq!(running.finish().served_by(), "b");
}

#[test]
fn a_request_that_waits_for_an_arm_moves_when_that_is_stopped() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &format!("backends.b.slots = 1\n{A_B}"));
    let (gate, call, [mut running, mut queued]) = gateway.queue_in_new_arm(&mocks[1..]);
    gateway.call_admin(&Request::post("/api/experiments/x/arms/new/stop", ""));
    assert_eq!(queued.finish().served_by(), "a");
    call.ok();
    assert!(running.finish().served_by() == "b" && gate.is_empty());

    mocks[1].answer(Call::ok);
    gateway.call_admin(&Request::post("/api/experiments/x/arms/new/resume", ""));
    assert!(gateway.routes(0..10).contains(&"new/b".into()));
}

#[test]
fn clients_that_pick_their_arm_make_it_invalid() {
    let mocks = Mock::fleet(["a", "b"]);
    let routes = Gateway::over(&mocks, A_B).routes(0..120);
    let gateway = Gateway::over(&mocks, A_B);
    let picked: Vec<_> = (0..120).filter(|it| routes[*it] == "old/a").collect();
    picked.iter().for_each(|it| _ = gateway.call(&turn(*it)));
    wait_until("it is invalid", || experiment_report(&gateway, "")["verdict"] == "invalid");
}

#[test]
fn replies_that_do_not_stream_are_not_passed_off_as_equivalent() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &format!("{A_B}metric = 'tpot'"));
    (0..10).for_each(|it| _ = gateway.call(&chat(&words(it, 1))));
    gateway.records(10);
    assert_has(experiment_report(&gateway, "")["summary"].as_str().unwrap(), "have them stream");
}

#[test]
fn requests_of_the_time_that_an_arm_was_drained_count_for_neither_arm() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, A_B);
    gateway.routes(0..20);
    gateway.call_admin(&Request::post("/api/backends/b/drain", ""));
    assert!(gateway.routes(20..220).iter().all(|route| route.ends_with("/a")));
    gateway.call_admin(&Request::post("/api/backends/b/resume", ""));
    gateway.routes(220..240);
    gateway.records(240);
    let gateway = gateway.restarted();
    let report = experiment_report(&gateway, "");
    assert_eq!(
        json!([report["epoch"], report["winner"], report["arms"][1]["failovers"], kinds(&report)]),
        json!([1, null, 0, ["left_out"]])
    );
    assert!((30..=40).contains(&requests_in(&report)), "{report}");
}

#[test]
fn tenants_that_only_the_control_serves_make_it_unfair() {
    let mocks = Mock::fleet(["a", "b"]);
    let tenants = "tenants.qa.keys = ['q']\ntenants.prod.keys = ['p']\n";
    let gateway = Gateway::over(&mocks, &format!("{tenants}{A_B}tenants = ['qa']"));
    for conversation in 0..60 {
        for key in ["p", "p", "q"] {
            gateway.call(&turn(conversation).key(key));
        }
    }
    gateway.records(180);
    let report = experiment_report(&gateway, "");
    assert_eq!(json!([report["unfair"], kinds(&report)]), json!([true, ["other_traffic"]]));
}

#[test]
fn a_report_merges_replicas_whatever_their_epochs_numbers() {
    let mocks = Mock::fleet(["a", "b"]);
    let salted = format!("{A_B}salt = 'other'");
    let [first, second, stranger] =
        [A_B, &salted, &salted].map(|config| Gateway::over(&mocks, config));
    second.routes(0..5);
    second.reload(&config_for(&mocks, A_B));
    first.routes(0..30);
    second.routes(20..40);
    stranger.routes(0..5);
    first.records(30);
    second.records(25);
    let folders = [&first, &second, &stranger, &second]
        .map(|gateway| gateway.sandbox.path("tailwise-data").display().to_string());
    let report = experiment_report(&first, &format!("--data-dir {}", folders.join(" ")));
    let conversations: u64 =
        (0..2).map(|at| report["arms"][at]["conversations"].as_u64().unwrap()).sum();
    assert_eq!(
        json!([report["journals"], requests_in(&report), conversations, kinds(&report)]),
        json!([2, 50, 40, ["replica_left_out"]])
    );
}

#[test]
fn an_arm_with_no_backend_or_a_stopped_one_changes_no_answer_about_context() {
    let mocks = [Mock::new("a", Face::Generic), Mock::closed("b", Face::Generic)];
    let config = format!("backends.a.context = 500\nbackends.b.context = 8000\n{A_B}");
    let gateway = Setup::new(&mocks, &config).start_without_waiting();
    gateway.wait_for_metric("backend_up backend=a", 1);
    for session in 0..8 {
        let long = chat(&words(0, 2000)).header("x-session-id", &session.to_string());
        gateway.call(&long).assert_error(400, "context_length_exceeded");
    }
    mocks[1].open();
    gateway.wait_for_fleet();
    let context =
        || gateway.call(&Request::get("/v1/models")).json()["data"][0]["max_model_len"].clone();
    assert_eq!(context(), 8000);
    assert_eq!(
        gateway.call_admin(&Request::post("/api/experiments/x/arms/new/stop", "")).status,
        204
    );
    assert_eq!(context(), 500);
}
