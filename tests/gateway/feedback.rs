//! `POST /v1/feedback`

use crate::support::*;

fn score(id: &str, score: impl Into<Value>) -> Request {
    Request::post("/v1/feedback", json!({"request_id": id, "score": score.into()}))
}

fn stored(gateway: &Gateway) -> Vec<f64> {
    let journal = rusqlite::Connection::open(gateway.sandbox.path(JOURNAL)).unwrap();
    let mut query = journal.prepare("SELECT score FROM feedback ORDER BY arrived_at_us").unwrap();
    query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

#[test]
fn a_caller_scores_only_its_own_requests_at_once_or_after_a_restart() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = Gateway::over(&mocks, "tenants.t.keys = ['t']\ntenants.u.keys = ['u']");
    let ask = |gateway: &Gateway, key| gateway.call(&turn(0).key(key).header("x-request-id", "r1"));
    ask(&gateway, "t");
    for value in [0.25, 0.5] {
        let reply = gateway.call(&score("r1", value).key("t"));
        assert_eq!(
            (reply.status, reply.json()),
            (200, json!({"request_id": "r1", "score": value}))
        );
        assert_eq!(stored(&gateway), [value]);
        let [others, unknown] = ["r1", "r2"].map(|id| gateway.call(&score(id, 0).key("u")));
        others.assert_error(404, "not_found");
        assert_eq!(others.body, unknown.body);
        gateway = gateway.restarted();
    }
    ask(&gateway, "u");
    assert_eq!(gateway.call(&score("r1", 1).key("u")).status, 200);
    assert_eq!(stored(&gateway), [0.5, 1.0]);

    gateway.call(&score("r1", 1)).assert_error(401, "invalid_api_key");
    for bad in [score("r1", 1.5), score("r1", -0.1), score("r1", "1"), score("", 1)] {
        gateway.call(&bad.key("t")).assert_error(400, "invalid_request");
    }
    let large = score("r1", 1).with("comment", "x".repeat(5000));
    gateway.call(&large.key("t")).assert_error(413, "request_too_large");

    gateway.records(2);
    gateway.sandbox.sql("DELETE FROM requests WHERE tenant = 't'");
    assert_eq!(stored(&gateway), [1.0]);
}

#[test]
fn scores_decide_an_experiment() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &format!("{A_B}metric = 'feedback'"));
    for session in 0..130 {
        let reply = gateway.call(&turn(session));
        let value = if reply.arm() == "new" { 0.75 } else { 0.25 };
        let scored = gateway.call(&score(reply.head.header("x-request-id").unwrap(), value));
        assert_eq!(scored.status, 200);
    }
    gateway.records(130);
    let report = experiment_report(&gateway, "");
    assert_eq!(
        report["headline"],
        "new wins on the mean score, which is 50.0 points higher than with old."
    );
    wait_until("the API agrees", || gateway.admin_json("/api/experiments/x")["winner"] == "new");
}
