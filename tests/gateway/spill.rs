//! A request that would miss the SLO goes to its model's `spill`, if its tenant may go there.

use crate::support::*;

const MODELS: &str = "backends.own.slots = 1\nbackends.paid.engine = 'hosted'\nslo.ttft = '2s'\n\
    models.smollm2 = { backends.own = 'smollm2', spill = 'cloud', fallback = 'cloud', price = { input = 1, output = 1 } }\n\
    models.cloud = { backends.paid = 'mini', price = { input = 2, output = 8 } }\n";

fn start(mocks: &[Mock], more: &str) -> Gateway {
    Setup { flags: "", ..Setup::new(mocks, &format!("{MODELS}{more}")) }.start()
}

/// Takes the only slot, until the call is answered.
fn fill(gateway: &Gateway, gate: &Gate, key: &str) -> (Client, Call) {
    (gateway.open(&chat("Hold").key(key)), gate.next())
}

#[test]
fn it_goes_only_when_it_would_be_late_and_is_answered_and_priced_as_the_other_model() {
    let mocks = Mock::fleet(["own", "paid"]);
    let (gateway, gate) = (start(&mocks, ""), Gate::on(&mocks[..1]));
    let usage = r#""usage":{"prompt_tokens":10,"completion_tokens":5}"#;
    mocks[1].answer(move |call| {
        call.reply(200, &format!(r#"{{"model":"mini","choices":[],{usage}}}"#))
    });
    let (mut first, holder) = fill(&gateway, &gate, "none");
    let reply = gateway.call(&chat("Hi"));
    assert_eq!([&*reply.served_by(), reply.json()["model"].as_str().unwrap()], ["paid", "cloud"]);
    assert_eq!(mocks[1].posts()[0].json()["model"], "mini");
    let record = &gateway.records(1)[0];
    assert_eq!(json!([record["model"], record["cost"]]), json!(["cloud", 6e-5]));

    holder.ok();
    assert_eq!(first.finish().served_by(), "own");
    assert_eq!(gateway.metric("spills_total model=smollm2"), 1.0);
}

#[test]
fn it_comes_back_if_the_other_model_refuses_it_or_fails() {
    for status in [400, 429, 500] {
        let mocks = Mock::fleet(["own", "paid"]);
        let (gateway, gate) = (start(&mocks, ""), Gate::on(&mocks[..1]));
        mocks[1].answer(move |call| call.reply(status, "{}"));
        let (_first, holder) = fill(&gateway, &gate, "none");
        let mut client = gateway.open(&chat("Hi"));
        gateway.wait_for_metric("failed_spills_total model=smollm2", 1);
        holder.ok();
        gate.next().ok();
        assert_eq!(client.finish().served_by(), "own", "{status}");
        assert_eq!(gateway.column("model", 2), json!(["smollm2", "smollm2"]));
        assert_eq!(mocks[1].posts().len(), 1);
    }
}

#[test]
fn what_may_not_leave_waits_however_late_it_is() {
    let mocks = Mock::fleet(["own", "paid"]);
    let tenants = "tenants.free.keys = ['free']\n\
        tenants.home = { keys = ['home'], spill = false }\n\
        tenants.limited = { keys = ['limited'], models = ['smollm2'] }\n\
        tenants.spent = { keys = ['spent'], budget = { tokens = 0, period = 'day' } }\n\
        tenants.bulk = { keys = ['bulk'], priority = 'batch' }";
    let (gateway, gate) = (start(&mocks, tenants), Gate::on(&mocks[..1]));
    // A stream that has begun, so that nothing ends or moves it.
    let (_first, mut holder) = (gateway.open(&stream("Hold").key("home")), gate.next());
    holder.begin(&token("a"));
    let stay = ["home", "limited", "bulk"].map(|key| chat("Hi").key(key));
    let stay = stay.into_iter().chain([embedding(json!("Hi")).key("free")]);
    let _waiting: Vec<_> = stay.map(|request| gateway.open(&request)).collect();
    gateway.wait_for_metric("queued_requests", 4);
    gateway.call(&chat("Hi").key("spent")).assert_error(429, "insufficient_quota");
    pause(2100);
    assert_eq!(gateway.call(&chat("Hi").key("free")).served_by(), "paid");
    assert_eq!((mocks[1].posts().len(), gateway.metric("queued_requests")), (1, 4.0));
}

#[test]
fn a_tenant_that_may_not_spill_does_not_fall_back_there_either() {
    let mocks = [Mock::closed("own", Face::Generic), Mock::new("paid", Face::Generic)];
    let tenants = "tenants.free.keys = ['free']\ntenants.home = { keys = ['home'], spill = false }";
    // The other model is its spill, its fallback, or both.
    for left_out in ["", "spill = 'cloud', ", "fallback = 'cloud', "] {
        let config = format!("{MODELS}{tenants}").replacen(left_out, "", 1);
        let gateway = Setup { flags: "", ..Setup::new(&mocks, &config) }.start_without_waiting();
        gateway.wait_for_metric("backend_up backend=paid", 1);
        gateway.call(&chat("Hi").key("home")).assert_error(503, "no_backend");
        assert_eq!(gateway.call(&chat("Hi").key("free")).served_by(), "paid");
    }
    assert_eq!(mocks[1].posts().len(), 3);
}

#[test]
fn a_tenant_that_may_not_spill_gets_no_hosted_backend_or_arm_unless_it_names_such_a_model() {
    let both = "backends.paid.engine = 'hosted'\nmodels.cloud.backends.paid = 'mini'\n\
                models.smollm2.backends = { own = 'smollm2', paid = 'mini' }\n\
                tenants.home = { keys = ['home'], spill = false }\n";
    let experiment = &*A_B.replace("'a'", "'own'").replace("'b'", "'paid'");
    for more in ["", experiment] {
        let mocks = Mock::fleet(["own", "paid"]);
        let gateway = Gateway::over(&mocks, &format!("{both}{more}"));
        for topic in 0..8 {
            assert_eq!(gateway.call(&chat(&words(topic, 5)).key("home")).served_by(), "own");
        }
        assert!(mocks[1].posts().is_empty());
        assert_eq!(
            gateway.call(&chat("Hi").with("model", "cloud").key("home")).served_by(),
            "paid"
        );
    }
}

#[test]
fn a_stream_comes_back_from_a_provider_that_hangs() {
    let mocks = Mock::fleet(["own", "paid"]);
    let config = MODELS.replace("'2s'", "'200ms'");
    let gateway = Setup { flags: "", ..Setup::new(&mocks, &config) }.start();
    let (own, _silent) = (Gate::on(&mocks[..1]), Gate::on(&mocks[1..]));
    let _holder = fill(&gateway, &own, "none");
    // One that this machine delays by half the target stays, so several may be needed.
    let mut clients = Vec::new();
    wait_until("a request spills", || {
        clients.push(gateway.open(&stream("Hi")));
        pause(150);
        !mocks[1].posts().is_empty()
    });
    wait_until("it comes back", || gateway.metric("failed_spills_total model=smollm2") > 0.0);
}
