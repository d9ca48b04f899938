//! From the file as written to a [`Config`]: defaults, flags, and the rules that span keys.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use tailwise_core::{OnOverload, Policy, Slo};

use crate::error::{Problem, suggest};
use crate::file::{self, File};
use crate::{
    Admin, Allowed, Backend, Config, Flags, Member, Model, Routing, Secret, TokenizerSource,
};

const API_PORT: u16 = 8099;
const ADMIN_PORT: u16 = 8098;
const LEAST_JOURNAL_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 256;
const MAX_LABEL_BYTES: usize = 1024;

pub(crate) fn validate(file: File, folder: &Path, flags: &Flags) -> Result<Config, Problem> {
    let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let listen = flags.listen.or(file.listen).unwrap_or(loopback(API_PORT));
    if !listen.ip().is_loopback() && flags.auth.or(file.auth).is_none() {
        let fix = format!(
            "anyone who reaches {listen} could use the backends; if that is intended, \
             set auth = \"none\" or pass --auth none"
        );
        return Err(Problem::new(&["listen"], fix));
    }
    let admin = Admin {
        listen: flags.admin_listen.or(file.admin.listen).unwrap_or(loopback(ADMIN_PORT)),
        token: secret(file.admin.token, folder, &["admin", "token"])?,
    };
    if !admin.listen.ip().is_loopback() && admin.token.is_none() {
        let fix =
            format!("{} is not loopback; set token under [admin] in a config file", admin.listen);
        return Err(Problem::new(&["admin", "listen"], fix));
    }
    if admin.listen == listen && listen.port() != 0 {
        let fix = format!("the API and the admin listener are both on {listen}; change one port");
        return Err(Problem::new(&["admin", "listen"], fix));
    }

    let mut backends: Vec<Backend> = Vec::new();
    for (name, written) in file.backends {
        if let Some(twin) = backends.iter().find(|other| other.url == written.url) {
            let fix =
                format!("{:?} has the same URL, so slots would count twice; keep one", twin.name);
            return Err(Problem::new(&["backends", &name, "url"], fix));
        }
        backends.push(backend(name, written, folder)?);
    }
    if backends.is_empty() {
        let fix = "there are no backends; add a [backends.NAME] table with a url";
        return Err(Problem::new(&["backends"], fix));
    }

    let discover_models = file.discover_models.unwrap_or(true);
    if !discover_models && file.models.is_empty() {
        let fix = "nothing would be served; set it to true, or add a [models.\"NAME\"] table";
        return Err(Problem::new(&["discover_models"], fix));
    }
    if file.models.len() > file.limits.max_models as usize {
        let fix = format!("the file names {} models; raise the limit", file.models.len());
        return Err(Problem::new(&["limits", "max_models"], fix));
    }
    if file.journal.max_size < LEAST_JOURNAL_BYTES {
        return Err(Problem::new(&["journal", "max_size"], "must be at least \"1MiB\""));
    }
    let routing = Routing {
        slo: flags.slo.over(file.slo.over(Slo::default())),
        policy: flags.policy.unwrap_or(Policy::Slo),
        on_overload: OnOverload::Defer,
        tokenizer: flags.tokenizer.clone(),
    };
    let models = file.models.into_iter();
    let models = models
        .map(|(name, written)| model(name, written, &backends, routing.slo, folder, flags))
        .collect::<Result<_, _>>()?;

    let data_dir = file.data_dir.map_or("tailwise-data".into(), |path| folder.join(path));
    Ok(Config {
        listen,
        admin,
        allowed: allowed(file.allowed_hosts, file.allowed_origins)?,
        data_dir: flags.data_dir.clone().unwrap_or(data_dir),
        threads: flags.threads,
        limits: file.limits,
        journal: file.journal,
        backends,
        models,
        discover_models,
        routing,
    })
}

fn backend(name: String, written: file::Backend, folder: &Path) -> Result<Backend, Problem> {
    if !is_name(&name) || !name.is_ascii() {
        let fix = format!(
            "the name goes into a header; use 1 to {MAX_NAME_BYTES} printable ASCII characters"
        );
        return Err(Problem::new(&["backends", &name], fix));
    }
    let file::Backend { url, api_key, engine, slots, context, kv_tokens, labels } = written;
    if labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_LABEL_BYTES
    {
        let fix =
            format!("every record stores them; shorten them to {MAX_LABEL_BYTES} bytes in all");
        return Err(Problem::new(&["backends", &name, "labels"], fix));
    }
    let api_key = secret(api_key, folder, &["backends", &name, "api_key"])?;
    Ok(Backend { name, url, api_key, engine, slots, context, kv_tokens, labels })
}

fn model(
    name: String,
    written: file::Model,
    backends: &[Backend],
    base_slo: Slo,
    folder: &Path,
    flags: &Flags,
) -> Result<Model, Problem> {
    let bad_name = format!("use 1 to {MAX_NAME_BYTES} printable characters for a model's name");
    if !is_name(&name) {
        return Err(Problem::new(&["models", &name], bad_name));
    }
    if written.backends.as_ref().is_some_and(|members| members.is_empty()) {
        let fix = "name a backend, or remove the key to use every backend that lists this model";
        return Err(Problem::new(&["models", &name, "backends"], fix));
    }
    let mut members = Vec::new();
    for (backend_name, file::NameOrMember(member)) in written.backends.unwrap_or_default() {
        let key = ["models", &name, "backends", &backend_name];
        let Some(backend) = backends.iter().position(|backend| backend.name == backend_name) else {
            let known: Vec<_> = backends.iter().map(|backend| backend.name.as_str()).collect();
            return Err(Problem::new(
                &key,
                format!("no such backend; {}", suggest(&backend_name, &known)),
            ));
        };
        let model = member.model.unwrap_or_else(|| name.clone());
        if !is_name(&model) {
            return Err(Problem::new(&key, bad_name));
        }
        members.push(Member { backend, model, context: member.context });
    }
    let tokenizer = match (&flags.tokenizer, written.tokenizer) {
        (None, Some(text)) => Some(
            TokenizerSource::resolve(&text, folder)
                .map_err(|fix| Problem::new(&["models", &name, "tokenizer"], fix))?,
        ),
        (flag, _) => flag.clone(),
    };
    let routing = Routing {
        slo: flags.slo.over(written.slo.over(base_slo)),
        policy: flags.policy.or(written.policy).unwrap_or(Policy::Slo),
        on_overload: written.on_overload.unwrap_or(OnOverload::Defer),
        tokenizer,
    };
    if routing.on_overload == OnOverload::Reject
        && (routing.policy != Policy::Slo || routing.slo.ttft.or(routing.slo.e2e).is_none())
    {
        let fix =
            "\"reject\" needs the slo policy and a ttft or e2e target; set those, or use \"defer\"";
        return Err(Problem::new(&["models", &name, "on_overload"], fix));
    }
    Ok(Model { name, members, routing })
}

fn allowed(hosts: Vec<String>, origins: Vec<String>) -> Result<Allowed, Problem> {
    let tidy = |names: Vec<String>| -> Vec<String> {
        names.iter().map(|name| name.trim_end_matches('/').to_ascii_lowercase()).collect()
    };
    let allowed = Allowed { hosts: tidy(hosts), origins: tidy(origins) };
    let is_host = |host: &str| host == "*" || !host.contains(['/', '*']);
    if let Some(host) = allowed.hosts.iter().find(|host| !is_host(host)) {
        let fix = format!("{host:?} is not a host; write a whole name such as \"llm.example.com\"");
        return Err(Problem::new(&["allowed_hosts"], fix));
    }
    let is_origin = |origin: &str| {
        origin == "*"
            || origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']))
    };
    if let Some(origin) = allowed.origins.iter().find(|origin| !is_origin(origin)) {
        let fix =
            format!("{origin:?} is not an origin; write one such as \"https://chat.example.com\"");
        return Err(Problem::new(&["allowed_origins"], fix));
    }
    Ok(allowed)
}

fn secret(
    spelling: Option<String>,
    folder: &Path,
    key: &[&str],
) -> Result<Option<Secret>, Problem> {
    let secret = spelling.map(|spelling| Secret::resolve(&spelling, folder));
    secret.transpose().map_err(|fix| Problem::new(key, fix))
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.trim() == name
        && !name.contains(char::is_control)
}
