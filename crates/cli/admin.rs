//! `tailwise admin`: changes to a running gateway, with its address and token found for you.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tailwise_config::{BackendUrl, Config, Flags};
use tailwise_store::state::State;

use crate::serve::reachable;

/// A reload or an upgrade may spend five minutes downloading a tokenizer.
const TIMEOUT: Duration = Duration::from_mins(6);
/// It keeps a page well under the 10 MB that the client reads.
const PAGE_SIZE: u32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: Target,
}

// The gateway that a command is for. clap would take a doc comment for the command's own.
#[derive(clap::Args)]
pub struct Target {
    /// The gateway's config file, for its admin address, token and data folder
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder that has admin.token [default: the config's, or ./tailwise-data]
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The admin listener [default: the config's, or http://127.0.0.1:8098]
    #[arg(long, global = true, value_name = "URL")]
    url: Option<BackendUrl>,
    /// The environment variable that holds the token, for a gateway on another machine
    #[arg(long, global = true, value_name = "VARIABLE")]
    token_env: Option<String>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Send a backend no new requests
    Drain { backend: String },
    /// Send to a drained backend again
    Resume { backend: String },
    /// Add a backend, given JSON such as {"url": "http://gpu3:8000"}
    Add {
        backend: String,
        /// [default: read from stdin, which keeps an api_key out of the process list]
        json: Option<String>,
    },
    /// Remove a backend
    Remove { backend: String },
    /// Stop an arm of an experiment
    StopArm { experiment: String, arm: String },
    /// Resume a stopped arm
    ResumeArm { experiment: String, arm: String },
    #[command(flatten)]
    Rollout(crate::experiment::Rollout),
    /// Load the config file again
    Reload,
    /// Start the binary again, and let it take over without refusing a request
    Upgrade,
    /// Print the audit log, newest first, as a JSON array
    Audit,
    /// Print a link to the dashboard that signs you in
    Dashboard,
    /// Print the admin token
    Token,
}

/// An admin listener, and its token.
pub struct Client {
    url: String,
    token: Option<String>,
    state: State,
}

#[derive(Debug)]
struct NeedsToken(String);

impl fmt::Display for NeedsToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} needs its admin token; give the gateway's --config or --data-dir", self.0)
    }
}

pub fn run(Args { command, target }: Args) -> anyhow::Result<()> {
    let gateway = target.connect()?;
    let send = |method, path: &[&str], body: &str| {
        let json = gateway.send(method, path, body)?;
        anyhow::Ok(if json.is_null() { "Done.".into() } else { format!("{json:#}") })
    };
    let text = match command {
        Command::Drain { backend } => send("POST", &["backends", &backend, "drain"], "")?,
        Command::Resume { backend } => send("POST", &["backends", &backend, "resume"], "")?,
        Command::Add { backend, json } => {
            let json = json.map_or_else(|| std::io::read_to_string(std::io::stdin()), Ok)?;
            send("PUT", &["backends", &backend], &json)?
        }
        Command::Remove { backend } => send("DELETE", &["backends", &backend], "")?,
        Command::StopArm { experiment, arm } => {
            send("POST", &["experiments", &experiment, "arms", &arm, "stop"], "")?
        }
        Command::ResumeArm { experiment, arm } => {
            send("POST", &["experiments", &experiment, "arms", &arm, "resume"], "")?
        }
        Command::Rollout(rollout) => rollout.send(send)?,
        Command::Reload => send("POST", &["reload"], "")?,
        Command::Upgrade => send("POST", &["upgrade"], "")?,
        Command::Audit => format!("{:#}", gateway.all_pages(&["audit"], "entries", "before")?),
        Command::Dashboard => dashboard_link(&gateway.url, gateway.token.as_deref()),
        Command::Token => gateway.token.with_context(|| {
            let path = gateway.state.admin_token_path();
            format!("there is no {}; give the gateway's data folder as --data-dir", path.display())
        })?,
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

pub fn print_json(json: &Value) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{json:#}")?)
}

pub fn url_of(listen: SocketAddr, has_tls: bool) -> String {
    format!("{}://{}", if has_tls { "https" } else { "http" }, reachable(listen))
}

/// A browser sends no fragment, so the token reaches no proxy's log.
pub fn dashboard_link(url: &str, token: Option<&str>) -> String {
    let encoded = token.map(|token| utf8_percent_encode(token, NON_ALPHANUMERIC));
    format!("{url}/{}", encoded.map(|token| format!("#token={token}")).unwrap_or_default())
}

impl Target {
    pub fn connect(self) -> anyhow::Result<Client> {
        let flags = Flags { data_dir: self.data_dir.clone(), ..Flags::default() };
        let config = self.config.map(|path| Config::load(&path, &flags)).transpose();
        let config = config.map_err(|error| {
            anyhow!("{error}\nTo do without the config and its secrets, give --url and --data-dir.")
        })?;
        let admin = config.as_ref().map(|config| &config.admin);
        let url = match (self.url, admin) {
            (Some(url), _) => url.to_string(),
            (None, Some(admin)) => url_of(admin.listen, admin.tls.is_some()),
            (None, None) => "http://127.0.0.1:8098".into(),
        };
        let data_dir = config.as_ref().map(|config| config.data_dir.clone()).or(self.data_dir);
        let state = State::at(&data_dir.unwrap_or("tailwise-data".into()));
        let token = match (self.token_env, admin.and_then(|admin| admin.token.as_ref())) {
            (Some(name), _) => {
                Some(std::env::var(name).ok().context("--token-env: it is not set")?)
            }
            (None, Some(token)) => Some(token.expose().to_owned()),
            (None, None) => state.admin_token()?,
        };
        Ok(Client { url, token, state })
    }
}

impl Client {
    /// Returns the reply's JSON, which is null if it has none.
    pub fn send(&self, method: &str, path: &[&str], body: &str) -> anyhow::Result<Value> {
        let target = route(path);
        self.call(self.token.as_deref(), method, &target, body).or_else(|error| {
            // The gateway may have just loaded its first tenant, and only now written a token.
            let may_be_new = self.token.is_none() && error.is::<NeedsToken>();
            match self.state.admin_token()?.filter(|_| may_be_new) {
                Some(new) => self.call(Some(&new), method, &target, body),
                None => Err(error),
            }
        })
    }

    /// The `list` of every page, as one array. A page's `next` is sent as the parameter `cursor`.
    pub fn all_pages(&self, path: &[&str], list: &str, cursor: &str) -> anyhow::Result<Value> {
        let (mut all, mut query) = (Vec::new(), String::new());
        loop {
            let target = format!("{}?limit={PAGE_SIZE}{query}", route(path));
            let mut page = self.call(self.token.as_deref(), "GET", &target, "")?;
            all.append(page[list].as_array_mut().context("the reply is not a list")?);
            let next = match page["next"].take() {
                Value::Null => return Ok(all.into()),
                Value::String(text) => text,
                number => number.to_string(),
            };
            query = format!("&{cursor}={}", utf8_percent_encode(&next, NON_ALPHANUMERIC));
        }
    }

    fn call(
        &self,
        token: Option<&str>,
        method: &str,
        target: &str,
        body: &str,
    ) -> anyhow::Result<Value> {
        let url = &self.url;
        let mut request =
            ureq::http::Request::builder().method(method).uri(format!("{url}{target}"));
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let mut reply = agent()
            .run(request.body(body)?)
            .map_err(|error| anyhow!("cannot call {url}: {error}"))?;
        if reply.headers().contains_key("x-tailwise-replicated") {
            eprintln!("warning: Redis is away; the other replicas get this change when it is back");
        }
        let json: Value =
            serde_json::from_str(&reply.body_mut().read_to_string()?).unwrap_or_default();
        match (reply.status().as_u16(), json["error"]["message"].as_str()) {
            (200 | 204, _) => Ok(json),
            (401, _) => bail!(NeedsToken(url.into())),
            (_, Some(message)) => bail!("{message}"),
            (status, None) => bail!("{url} answered {status}; is it the admin listener?"),
        }
    }
}

fn route(path: &[&str]) -> String {
    let parts = path.iter().map(|part| format!("/{}", utf8_percent_encode(part, NON_ALPHANUMERIC)));
    format!("/api{}", parts.collect::<String>())
}

/// The token goes to that address alone: through no proxy, and after no redirect.
fn agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder()
        .tls_config(tailwise_prompt::system_tls())
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(TIMEOUT));
    config.build().new_agent()
}
