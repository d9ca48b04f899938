//! A running gateway, and the ways to observe it.

use std::net::SocketAddr;

use rusqlite::types::ValueRef;
use rustix::process::Pid;
use serde_json::Value;

use super::{Client, Mock, Process, Reply, Request, Sandbox, wait_until};

pub struct Gateway {
    pub api: SocketAddr,
    pub admin: SocketAddr,
    pub process: Process,
    pub sandbox: Sandbox,
}

/// `more` is in dotted keys, such as `backends.a.slots = 1`, which may come in any order.
pub fn config_for(mocks: &[Mock], more: &str) -> String {
    let url = |mock: &Mock| format!("backends.{}.url = \"{}\"\n", mock.name, mock.url());
    mocks.iter().map(url).collect::<String>() + more
}

pub struct Setup<'a> {
    pub mocks: &'a [Mock],
    pub config: &'a str,
    pub flags: &'a str,
    pub sandbox: Sandbox,
}

impl<'a> Setup<'a> {
    /// The policy is the one whose choices do not depend on how fast this machine is.
    pub fn new(mocks: &'a [Mock], config: &'a str) -> Self {
        Self { mocks, config, flags: "--policy least-requests", sandbox: Sandbox::new() }
    }

    pub fn start_without_waiting(self) -> Gateway {
        self.sandbox.write("tailwise.toml", &config_for(self.mocks, self.config));
        Gateway::launch(self.sandbox, &format!("serve --config tailwise.toml {}", self.flags))
    }

    /// Returns once every backend is up.
    pub fn start(self) -> Gateway {
        let gateway = self.start_without_waiting();
        gateway.wait_for_fleet();
        gateway
    }
}

impl Gateway {
    pub fn over(mocks: &[Mock], config: &str) -> Self {
        Setup::new(mocks, config).start()
    }

    pub fn launch(sandbox: Sandbox, command: &str) -> Self {
        let process =
            sandbox.spawn(&format!("{command} --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0"));
        let line =
            process.wait_for("listening api=").replace("https://", "").replace("http://", "");
        let (api, admin) = line.split_once(" admin=").unwrap();
        Self { api: api.parse().unwrap(), admin: admin.parse().unwrap(), process, sandbox }
    }

    pub fn wait_for_fleet(&self) {
        wait_until("every backend is up", || self.series("backend_up").iter().all(|up| *up == 1.0));
    }

    pub fn open(&self, request: &Request) -> Client {
        Client::connect(self.api).send(request)
    }

    /// For a body that is not text. `request` has none of its own.
    pub fn upload(&self, request: Request, body: &[u8]) -> Client {
        let mut client = self.open(&request.header("content-length", &body.len().to_string()));
        assert!(client.try_write(body));
        client
    }

    pub fn call(&self, request: &Request) -> Reply {
        self.open(request).finish()
    }

    /// As the operator, who has the token that the gateway generated.
    pub fn call_admin(&self, request: &Request) -> Reply {
        Client::connect(self.admin).send(&request.clone().or_key(self.generated_token())).finish()
    }

    #[track_caller]
    pub fn admin_json(&self, path: &str) -> Value {
        let reply = self.call_admin(&Request::get(path));
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json()
    }

    #[track_caller]
    pub fn reload(&self, config: &str) {
        self.sandbox.write("tailwise.toml", config);
        let reply = self.call_admin(&Request::post("/api/reload", ""));
        assert_eq!(reply.status, 200, "{reply:?}");
    }

    /// Returns the new process. `self.process` stays the first one.
    #[track_caller]
    pub fn upgrade(&self) -> Pid {
        let reply = self.call_admin(&Request::post("/api/upgrade", ""));
        assert_eq!(reply.status, 200, "{reply:?}");
        let pid = Pid::from_raw(reply.json()["pid"].as_i64().unwrap() as i32).unwrap();
        wait_until("the upgrade is logged", || self.process.successors().contains(&pid));
        pid
    }

    pub fn metrics(&self) -> String {
        self.call_admin(&Request::get("/metrics")).body
    }

    /// The sum of the series that match `name label=value ...`. The name lacks `tailwise_`.
    pub fn metric(&self, selector: &str) -> f64 {
        self.series(selector).iter().sum()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, value: u32) {
        wait_until(&format!("{selector} is {value}"), || self.metric(selector) == f64::from(value));
    }

    fn series(&self, selector: &str) -> Vec<f64> {
        let mut words = selector.split(' ');
        let name = format!("tailwise_{}", words.next().unwrap());
        let labels: Vec<_> = words.map(|label| label.replace('=', "=\"") + "\"").collect();
        let matches = |line: &&str| {
            line.split(['{', ' ']).next() == Some(&name)
                && labels.iter().all(|it| line.contains(it))
        };
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse().unwrap();
        self.metrics().lines().filter(matches).map(value).collect()
    }

    /// Waits for `count` records, checks that there are no more, and returns them by arrival.
    #[track_caller]
    pub fn records(&self, count: usize) -> Vec<Value> {
        wait_until(&format!("{count} records are written"), || self.journal().len() >= count);
        let records = self.journal();
        assert_eq!(records.len(), count, "{records:#?}");
        records
    }

    /// One column of [`Self::records`], as a JSON array.
    #[track_caller]
    pub fn column(&self, name: &str, count: usize) -> Value {
        self.records(count).iter().map(|record| record[name].clone()).collect()
    }

    pub fn journal(&self) -> Vec<Value> {
        let database =
            rusqlite::Connection::open(self.sandbox.path("tailwise-data/journal.db")).unwrap();
        let mut query = database.prepare("SELECT * FROM requests ORDER BY arrived_at_us").unwrap();
        let names: Vec<String> = query.column_names().map(Into::into).collect();
        let cell = |cell: ValueRef| match cell {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(number) => number.into(),
            ValueRef::Real(number) => number.into(),
            ValueRef::Text(text) => String::from_utf8_lossy(text).into(),
            ValueRef::Blob(bytes) => bytes.into(),
        };
        let rows = query.query_map([], |row| {
            Ok(names.iter().map(|name| (name, cell(row.get_ref_unwrap(&**name)))).collect())
        });
        rows.unwrap().map(Result::unwrap).collect()
    }

    pub fn report(&self, flags: &str) -> Value {
        self.sandbox.json(&format!("report {flags}"))
    }
}
