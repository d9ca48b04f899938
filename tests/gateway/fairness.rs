use crate::support::*;

/// Queues the requests behind one that holds the only slot, and returns each one's key in the
/// order in which the backend gets them.
fn order_of_service(flags: &str, tenants: &str, requests: &[(&str, usize, usize)]) -> Vec<String> {
    let mocks = Mock::fleet(["a"]);
    let config = format!(
        "backends.a.slots = 1\nslo.ttft = '1h'\nlimits.queue_timeout = '1h'\ntenants.first.keys = ['first']\n{tenants}"
    );
    let gateway = Setup { flags, ..Setup::new(&mocks, &config) }.start();
    let gate = Gate::on(&mocks);
    let (_first, holder) =
        (gateway.open(&chat("Hi").with("max_tokens", 1).key("first")), gate.next());
    let mut clients = Vec::new();
    for &(key, count, size) in requests {
        let request = |n| chat(&words(n, size)).with("max_tokens", 1).with("user", key).key(key);
        let topics = clients.len()..clients.len() + count;
        clients.extend(topics.map(|n| gateway.open(&request(n))));
        gateway.wait_for_metric("queued_requests", clients.len() as u32);
    }
    holder.ok();
    let serve = |_| {
        let call = gate.next();
        let key = call.seen.json()["user"].as_str().unwrap().to_owned();
        call.ok();
        key
    };
    (0..clients.len()).map(serve).collect()
}

fn count(order: &[String], key: &str) -> usize {
    order.iter().filter(|it| *it == key).count()
}

const POLICIES: [&str; 2] = ["--policy slo", "--policy least-requests"];

#[test]
fn a_quiet_tenant_passes_a_flood() {
    for flags in POLICIES {
        let tenants = "tenants.a.keys = ['flood']\ntenants.b.keys = ['quiet']";
        let order = order_of_service(flags, tenants, &[("flood", 60, 10), ("quiet", 1, 10)]);
        assert_eq!(count(&order[..2], "quiet"), 1, "{flags}: {order:?}");
    }
}

#[test]
fn the_fleet_is_shared_by_weight_and_in_tokens() {
    for flags in POLICIES {
        let tenants = "tenants.a = { keys = ['a'], weight = 3 }\ntenants.b.keys = ['b']";
        let order = order_of_service(flags, tenants, &[("b", 40, 100), ("a", 40, 100)]);
        assert!((29..=31).contains(&count(&order[..40], "a")), "{flags}: {order:?}");
        let order = order_of_service(flags, tenants, &[("a", 40, 900), ("b", 40, 100)]);
        assert!((9..=11).contains(&count(&order[..40], "a")), "{flags}: {order:?}");
    }
}

#[test]
fn interactive_goes_before_batch_which_still_gets_a_tenth() {
    for flags in POLICIES {
        let tenants = "tenants.a = { keys = ['batch'], priority = 'batch', weight = 100 }\n\
                       tenants.b.keys = ['chat']";
        let order = order_of_service(flags, tenants, &[("batch", 20, 100), ("chat", 50, 100)]);
        assert_eq!(order[0], "chat");
        assert!((4..=6).contains(&count(&order[..50], "batch")), "{flags}: {order:?}");
    }
}

#[test]
fn a_tenant_has_its_own_slo_and_its_own_answer_to_overload() {
    let mocks = Mock::fleet(["a"]);
    let config = "backends.a.slots = 1\nmodels.smollm2.slo = { ttft = '1h', tpot = '1s' }\n\
                  tenants.patient.keys = ['patient']\n\
                  tenants.hasty = { keys = ['hasty'], slo = { ttft = '1s', e2e = '1m' }, on_overload = 'reject' }";
    let gateway = Setup { flags: "--slo e2e=2h", ..Setup::new(&mocks, config) }.start();
    let gate = Gate::on(&mocks);
    let (mut running, call) = (gateway.open(&stream("Hi").key("patient")), gate.next());
    let mut waiting = gateway.open(&stream("Hi").key("patient"));
    gateway.wait_for_metric("queued_requests", 1);
    let shed = gateway.call(&stream("Hi").key("hasty").header("x-request-id", "shed"));
    shed.assert_error(503, "overloaded");
    let explanation = gateway.admin_json("/api/requests/shed");
    assert_eq!(explanation["candidates"][0]["backend"], "a");
    assert!(explanation["backend"].is_null() && explanation["tenant"] == "hasty");
    call.ok();
    gate.next().ok();
    assert_eq!([running.finish().status, waiting.finish().status], [200; 2]);
    let targets = |it: &Value| json!([it["slo_ttft_us"], it["slo_tpot_us"], it["slo_e2e_us"]]);
    let records = gateway.records(3);
    assert_eq!(targets(&records[0]), json!([3_600_000_000u64, 1_000_000, 7_200_000_000u64]));
    assert_eq!(targets(&records[2]), json!([1_000_000, 1_000_000, 7_200_000_000u64]));
}
