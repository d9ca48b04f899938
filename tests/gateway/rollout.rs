//! Ramps, promotions and rollbacks.

use std::collections::BTreeSet;

use crate::support::*;

#[track_caller]
fn admin(gateway: &Gateway, command: &str, exit_code: i32) -> String {
    gateway.sandbox.run(&format!("admin --url http://{} {command}", gateway.admin), exit_code)
}

fn serving(gateway: &Gateway) -> String {
    let backends: BTreeSet<_> = (0..12).map(|it| gateway.call(&turn(it)).served_by()).collect();
    backends.into_iter().collect()
}

fn rollout(gateway: &Gateway) -> Value {
    let rollout = &gateway.admin_json("/api/experiments/x")["rollout"];
    json!([rollout["state"], rollout["share"]])
}

#[test]
fn a_win_stands_through_a_ramp_and_a_promotion_and_the_loser_stays_out() {
    let mocks = Mock::fleet(["a", "b"]);
    // Scores make a win that does not depend on this machine's speed.
    let config = format!("{A_B}metric = 'feedback'");
    let gateway = Gateway::over(&mocks, &config);
    for reply in (0..130).map(|session| gateway.call(&turn(session))) {
        let (id, score) = (reply.head.header("x-request-id"), u8::from(reply.arm() == "new"));
        gateway.call(&Request::post("/v1/feedback", json!({"request_id": id, "score": score})));
    }
    wait_until("it wins", || gateway.admin_json("/api/experiments/x")["winner"] == "new");
    let verdict = |gateway: &Gateway| {
        let report = experiment_report(gateway, "");
        json!([report["epoch"], report["winner"], report["arms"][1]["comparison"]["standing"]])
    };

    let edited = config.replacen("0.5", "0.4", 1).replacen("0.5", "0.6", 1);
    gateway.reload(&config_for(&mocks, &edited));
    assert_eq!(verdict(&gateway), json!([2, "new", "better"]));
    admin(&gateway, "ramp x new 0.9", 0);
    assert_eq!(gateway.admin_json("/api/audit")["entries"][0]["detail"]["steps"], json!([0.9]));
    assert_eq!(
        (verdict(&gateway), rollout(&gateway)),
        (json!([3, "new", "better"]), json!(["ramping", 0.9]))
    );
    let in_new = gateway.routes(0..50).iter().filter(|route| *route == "new/b").count();
    assert!((40..50).contains(&in_new), "{in_new}");

    let promoted = gateway.call_admin(&Request::post("/api/experiments/x/arms/new/promote", ""));
    assert_eq!(promoted.status, 204);
    let gateway = gateway.killed().serve(&mocks, &edited);
    assert_eq!((&*serving(&gateway), rollout(&gateway)), ("b", json!(["promoted", 1.0])));
    assert_eq!(verdict(&gateway), json!([3, "new", "better"]));
    admin(&gateway, "drain b", 0);
    gateway.call(&turn(0)).assert_error(503, "no_backend");
    admin(&gateway, "resume b", 0);

    // The table goes while the gateway is down.
    let pool = |sandbox| Setup { sandbox, flags: "--policy round-robin", ..Setup::new(&mocks, "") };
    let gateway = pool(gateway.killed()).start();
    assert_eq!(serving(&gateway), "b");
    let gateway = pool(gateway.killed()).start();
    assert_eq!((&*serving(&gateway), &verdict(&gateway)[1]), ("b", &json!("new")));
    admin(&gateway, "reset-arms x", 0);
    assert_eq!(serving(&gateway), "ab");
    assert_eq!(serving(&pool(gateway.killed()).start()), "ab");
}

#[test]
fn a_schedule_needs_traffic_to_go_on_and_ends_with_a_stop() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, A_B);
    admin(&gateway, "ramp x new 0.4,0.6,1 --every 1ms", 0);
    pause(600);
    assert_eq!(rollout(&gateway), json!(["ramping", 0.4]));
    let mut sessions = 0..;
    wait_until("it takes the next step", || {
        gateway.call(&turn(sessions.next().unwrap()));
        gateway.admin_json("/api/experiments/x")["rollout"]["share"] == 0.6
    });

    mocks[1].answer(|call| call.replay(&format!("{ROLE}{FINISH}{DONE}")));
    wait_until("it is stopped", || {
        gateway.call(&turn(sessions.next().unwrap()));
        gateway.metric("experiment_arm_stopped") == 1.0
    });
    assert_eq!((&*serving(&gateway), rollout(&gateway)), ("a", json!(["ramping", 0.6])));
    assert_has(&admin(&gateway, "promote x new", 1), "were empty");

    mocks[1].answer(Call::ok);
    admin(&gateway, "resume-arm x new", 0);
    wait_until("it is promoted", || {
        gateway.call(&turn(sessions.next().unwrap()));
        gateway.admin_json("/api/experiments/x")["rollout"]["state"] == "promoted"
    });
    wait_until("it has all the traffic", || serving(&gateway) == "b");
}

#[test]
fn a_shadow_can_be_promoted_and_rolled_back_and_an_edit_of_the_shares_comes_later() {
    let mocks = Mock::fleet(["a", "b"]);
    let shadow = A_B.replacen(", share = 0.5", "", 1).replace("share", "shadow");
    let gateway = Gateway::over(&mocks, &shadow);
    admin(&gateway, "promote x new", 0);
    assert_eq!(serving(&gateway), "b");
    admin(&gateway, "rollback x", 0);
    assert_eq!((&*serving(&gateway), rollout(&gateway)), ("a", json!(["rolled_back", 1.0])));
    assert_eq!(mocks[1].posts().len(), 12);
    gateway.reload(&config_for(&mocks, A_B));
    assert_eq!((&*serving(&gateway), rollout(&gateway)), ("ab", json!([null, null])));

    for (command, error) in [
        ("promote y new", "no experiment has this name"),
        ("promote x newer", "no such arm"),
        ("ramp x new 1.5", "at most 1"),
        ("ramp x new 0.5,0.4 --every 1m", "larger than the one before"),
        ("ramp x new 0.5,0.6", "(every)"),
        ("ramp x new 0.5,0.6 --every soon", "every:"),
        ("ramp x old 0.5", "ramp that one"),
    ] {
        assert_has(&admin(&gateway, command, 1), error);
    }
}

#[test]
fn a_loser_serves_again_once_its_winner_has_left_the_config() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, A_B);
    admin(&gateway, "promote x new", 0);
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(serving(&gateway), "b");
    gateway.reload(&config_for(&mocks[..1], ""));
    assert_eq!(serving(&gateway), "a");
}

#[test]
fn a_loser_stays_out_though_the_table_was_edited_after_the_promotion() {
    let mocks = Mock::fleet(["a", "b"]);
    let setup = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, A_B) };
    let gateway = setup.start();
    admin(&gateway, "promote x new", 0);
    gateway.reload(&config_for(&mocks, &format!("{A_B}salt = 'another'")));
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(serving(&gateway), "b");
}

#[test]
fn an_old_promotion_does_not_decide_a_table_or_shares_that_come_back() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, A_B);
    let is_on_trial = |gateway: &Gateway| {
        assert_eq!((&*serving(gateway), rollout(gateway)), ("ab", json!([null, null])));
    };
    admin(&gateway, "promote x new", 0);
    gateway.reload(&config_for(&mocks, ""));
    gateway.reload(&config_for(&mocks, A_B));
    is_on_trial(&gateway);

    admin(&gateway, "promote x new", 0);
    // An epoch's start is kept in whole seconds.
    pause(1000);
    gateway.reload(&config_for(&mocks, &A_B.replacen("0.5", "0.9", 1).replacen("0.5", "0.1", 1)));
    gateway.reload(&config_for(&mocks, A_B));
    is_on_trial(&gateway);
}
