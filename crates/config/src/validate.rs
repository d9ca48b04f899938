//! From the file as written to a [`Config`]: defaults, flags, and the rules that span keys.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tailwise_core::{EngineKind, OnOverload, Policy, Slo};
use tokio_rustls::rustls::ServerConfig;

use crate::error::Problem;
use crate::file::{self, File};
use crate::files::Files;
use crate::provider::Provider;
use crate::{
    Admin, Allowed, Auth, Backend, Config, Flags, Group, Log, Routing, Secret, cluster, discovery,
    experiment, model, tenant, tls, tracing,
};

const API_PORT: u16 = 8099;
const ADMIN_PORT: u16 = 8098;
const LEAST_JOURNAL_BYTES: u64 = 1 << 20;
pub(crate) const MAX_BACKENDS: usize = 4096;
pub(crate) const MAX_NAME_BYTES: usize = 256;
const MAX_LABEL_BYTES: usize = 1024;

pub(crate) fn validate(file: File, files: &Files, flags: &Flags) -> Result<Config, Problem> {
    let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let listen = flags.listen.or(file.listen).unwrap_or(loopback(API_PORT));
    let stated_auth = flags.auth.or(file.auth);
    let auth = auth(stated_auth, !file.tenants.is_empty(), listen)?;
    let admin = Admin {
        listen: flags.admin_listen.or(file.admin.listen).unwrap_or(loopback(ADMIN_PORT)),
        token: secret(file.admin.token, files, &["admin", "token"])?,
        read_token: secret(file.admin.read_token, files, &["admin", "read_token"])?,
        tls: listener_tls(file.admin.tls, files, &["admin", "tls"])?,
    };
    if !admin.listen.ip().is_loopback() && admin.token.is_none() {
        let fix =
            format!("{} is not loopback; set token under [admin] in a config file", admin.listen);
        return Err(Problem::new(&["admin", "listen"], fix));
    }
    if let Some(read_token) = &admin.read_token
        && admin.token.as_ref().is_none_or(|token| token.expose() == read_token.expose())
    {
        let fix = "set token under [admin] too, to another secret; without it reading needs none";
        return Err(Problem::new(&["admin", "read_token"], fix));
    }
    if admin.listen == listen && listen.port() != 0 {
        let fix = format!("the API and the admin listener are both on {listen}; change one port");
        return Err(Problem::new(&["admin", "listen"], fix));
    }

    let (backends, groups) = backends(file.backends, files)?;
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
    if file.limits.buffered_bytes() < file.limits.max_body.saturating_mul(2) {
        return Err(Problem::new(&["limits", "max_buffered"], "must be at least twice max_body"));
    }
    let routing = Routing {
        slo: flags.slo.over(file.slo.over(Slo::default())),
        policy: flags.policy.unwrap_or(Policy::Slo),
        on_overload: OnOverload::Defer,
        tokenizer: flags.tokenizer.clone(),
    };
    let data_dir = file.data_dir.map_or("tailwise-data".into(), |path| files.folder.join(path));
    let mut config = Config {
        listen,
        tls: listener_tls(file.tls, files, &["tls"])?,
        auth,
        auth_is_stated: stated_auth.is_some(),
        tenants: Vec::new(),
        slo_flag: flags.slo,
        experiments: Vec::new(),
        left_out: Vec::new(),
        log: Log { format: flags.log_format.unwrap_or(file.log.format), ..file.log },
        admin,
        allowed: allowed(file.allowed_hosts, file.allowed_origins)?,
        data_dir: flags.data_dir.clone().unwrap_or(data_dir),
        threads: flags.threads,
        limits: file.limits,
        journal: file.journal,
        cluster: file.cluster.map(|table| cluster::validate(table, files)).transpose()?,
        tracing: file.tracing.map(|table| tracing::validate(table, files)).transpose()?,
        backends,
        groups,
        models: Vec::new(),
        discover_models,
        routing,
    };
    let (entries, slo) = (config.entries(), config.routing.slo);
    config.models = (file.models.into_iter())
        .map(|(name, written)| model::validate(name, written, &entries, slo, files, flags))
        .collect::<Result<_, _>>()?;
    model::check_other_models(&config)?;
    model::check_aliases(&config)?;
    config.tenants = tenant::validate(file.tenants, &config, files, flags)?;
    config.experiments = experiment::validate(file.experiments, &config)?;
    Ok(config)
}

fn auth(stated: Option<Auth>, has_tenants: bool, listen: SocketAddr) -> Result<Auth, Problem> {
    match stated {
        Some(auth) => Ok(auth),
        None if has_tenants => Ok(Auth::Keys),
        None if listen.ip().is_loopback() => Ok(Auth::None),
        None => {
            let fix = format!(
                "anyone who reaches {listen} could use the backends; add [tenants] with keys, set \
                 auth = \"keys\" to make keys at run time or, if that is intended, \
                 set auth = \"none\" or pass --auth none"
            );
            Err(Problem::new(&["listen"], fix))
        }
    }
}

fn listener_tls(
    written: Option<tls::Listener>,
    files: &Files,
    key: &[&str],
) -> Result<Option<Arc<ServerConfig>>, Problem> {
    written.map(|listener| listener.load(files)).transpose().map_err(|fix| Problem::new(key, fix))
}

fn backends(
    tables: BTreeMap<String, file::Backend>,
    files: &Files,
) -> Result<(Vec<Backend>, Vec<Group>), Problem> {
    if tables.is_empty() {
        let fix = "there are no backends; add a [backends.NAME] table with a url";
        return Err(Problem::new(&["backends"], fix));
    }
    let (mut backends, mut groups) = (Vec::<Backend>::new(), Vec::new());
    for (name, mut written) in tables {
        let (key, found) = match written.discover.take() {
            None => ("url", vec![backend(name.clone(), written, files)?]),
            Some(discover) => {
                let (group, members) = discovery::validate(name.clone(), discover, written, files)?;
                groups.push(group);
                ("discover", members)
            }
        };
        if backends.len() + found.len() > MAX_BACKENDS {
            return Err(Problem::new(&["backends"], format!("keep to {MAX_BACKENDS} backends")));
        }
        if let Some(twin) =
            backends.iter().find(|other| found.iter().any(|backend| backend.url == other.url))
        {
            let fix =
                format!("{:?} has the same URL, so slots would count twice; keep one", twin.name);
            return Err(Problem::new(&["backends", &name, key], fix));
        }
        backends.extend(found);
    }
    Ok((backends, groups))
}

pub(crate) fn backend(
    name: String,
    written: file::Backend,
    files: &Files,
) -> Result<Backend, Problem> {
    if !is_name(&name) || !name.is_ascii() {
        let fix = format!(
            "the name goes into a header; use 1 to {MAX_NAME_BYTES} printable ASCII characters"
        );
        return Err(Problem::new(&["backends", &name], fix));
    }
    let file::Backend { url, api_key, tls, engine, slots, context, kv_tokens, labels, .. } =
        written;
    let mut url =
        url.ok_or_else(|| Problem::new(&["backends", &name], "add the missing key url"))?;
    let provider =
        Provider::at(&url.host).filter(|_| engine.is_none_or(|kind| kind == EngineKind::Hosted));
    // A provider that is known by its address may be written without its `/v1`, as engines are.
    let has_version = url.base_path.contains("/v") || url.base_path.contains("/deployments/");
    url.omits_v1 &= engine == Some(EngineKind::Hosted) || (provider.is_some() && has_version);
    let engine = engine.or(provider.as_ref().map(|_| EngineKind::Hosted));
    let at = |key: &str, fix: &str| Problem::new(&["backends", &name, key], fix);
    if engine != Some(EngineKind::Hosted) && url.query.is_some() {
        return Err(at(
            "url",
            "only a backend with engine = \"hosted\" takes a query; give a key as api_key",
        ));
    } else if engine != Some(EngineKind::Hosted) && !written.forward_headers.is_empty() {
        return Err(at(
            "forward_headers",
            "an engine gets the clients' headers anyway; remove this, or set engine = \"hosted\"",
        ));
    } else if api_key.is_none() && written.api_key_header.is_some() {
        return Err(at("api_key_header", "there is no key to put in it; add api_key"));
    } else if written.sleep_after.is_some() && engine.is_some_and(|it| it != EngineKind::Vllm) {
        return Err(at("sleep_after", "only vLLM can be put to sleep; remove this"));
    } else if written.sleep_after.is_some_and(|time| time.is_zero()) {
        return Err(at("sleep_after", "must be longer than zero; remove it to keep vLLM awake"));
    }
    let header = |key, name: &str| {
        name.parse().map_err(|_| at(key, "write a header's name alone, such as \"x-api-key\""))
    };
    let api_key_header =
        written.api_key_header.as_deref().or(provider.and_then(|provider| provider.key_header));
    let api_key_header =
        api_key_header.map(|spelling| header("api_key_header", spelling)).transpose()?;
    let forward_headers =
        written.forward_headers.iter().map(|spelling| header("forward_headers", spelling));
    let forward_headers = forward_headers.collect::<Result<_, _>>()?;
    if labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_LABEL_BYTES
    {
        let fix =
            format!("every record stores them; shorten them to {MAX_LABEL_BYTES} bytes in all");
        return Err(Problem::new(&["backends", &name, "labels"], fix));
    }
    let api_key = secret(api_key, files, &["backends", &name, "api_key"])?;
    let tls = match tls {
        Some(_) if !url.tls => Err("the URL is plain http; write https://, or remove this".into()),
        tls => url.tls.then(|| tls.unwrap_or_default().load(files)).transpose(),
    };
    let tls = tls.map_err(|fix| Problem::new(&["backends", &name, "tls"], fix))?;
    Ok(Backend {
        name,
        group: None,
        url,
        api_key,
        api_key_header,
        forward_headers,
        tls,
        engine,
        translate: written.translate.unwrap_or_default(),
        slots,
        context,
        kv_tokens,
        labels,
        cost_per_hour: written.cost_per_hour,
        sleep_after: written.sleep_after,
    })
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
    files: &Files,
    key: &[&str],
) -> Result<Option<Secret>, Problem> {
    let secret = spelling.map(|spelling| Secret::resolve(&spelling, files));
    secret.transpose().map_err(|fix| Problem::new(key, fix))
}

pub fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.trim() == name
        && !name.contains(char::is_control)
}
