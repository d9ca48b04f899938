use super::{Call, Client, Gate, Gateway, Mock, Reply, Request, Value, stream};

/// The experiment `x`, over the backends `a` and `b`.
pub const A_B: &str = "[experiments.x]\nmodel = 'smollm2'\ncontrol = 'old'\n\
    arms.old = { backends = ['a'], share = 0.5 }\narms.new = { backends = ['b'], share = 0.5 }\n";

pub fn turn(conversation: usize) -> Request {
    stream("Hi").header("x-session-id", &conversation.to_string())
}

pub fn experiment_report(gateway: &Gateway, flags: &str) -> Value {
    gateway.sandbox.json(&format!("experiment report x --config tailwise.toml {flags}"))
}

pub fn requests_in(report: &Value) -> u64 {
    report["arms"].as_array().unwrap().iter().map(|arm| arm["requests"].as_u64().unwrap()).sum()
}

impl Reply {
    #[track_caller]
    pub fn arm(&self) -> &str {
        self.head.header("x-tailwise-arm").unwrap()
    }
}

impl Gateway {
    /// The arm and the backend of each conversation's next turn, as `old/a`.
    pub fn routes(&self, conversations: std::ops::Range<usize>) -> Vec<String> {
        let route = |reply: Reply| format!("{}/{}", reply.arm(), reply.served_by());
        conversations.map(|it| route(self.call(&turn(it)))).collect()
    }

    /// One request is held on `b`, which must have one slot, and a second waits behind it.
    pub fn queue_in_new_arm(&self, b: &[Mock]) -> (Gate, Call, [Client; 2]) {
        let in_new = self.routes(0..10).iter().position(|it| it == "new/b").unwrap();
        let gate = Gate::on(b);
        let (running, call) = (self.open(&turn(in_new)), gate.next());
        let queued = self.open(&turn(in_new));
        self.wait_for_metric("queued_requests", 1);
        (gate, call, [running, queued])
    }

    pub fn restarted(mut self) -> Self {
        self.process.terminate();
        let gateway = Self::launch(self.sandbox, "serve --config tailwise.toml");
        gateway.wait_for_fleet();
        gateway
    }
}
