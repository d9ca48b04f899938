//! How each program is configured. Peers are told the truth about the engines; tailwise is not.

use std::net::SocketAddr;
use std::path::Path;

use tailwise_emulator::Profile;
use tailwise_workload::Trace;

use crate::contender::{Contender, Program};
use crate::score::Slo;

/// The batch at which engines' speeds are compared.
const TYPICAL_BATCH: u32 = 8;
const TOP_WEIGHT: f64 = 100.0;
const USUAL_BALANCE: u32 = 4;

pub struct Setting<'a> {
    pub backends: Vec<(SocketAddr, Profile)>,
    pub trace: &'a Trace,
    pub slo: Slo,
    pub redis: Option<SocketAddr>,
}

/// Writes any config file into `folder`, where the program must run.
pub fn arguments(
    contender: Contender,
    setting: &Setting,
    [listen, metrics]: [SocketAddr; 2],
    folder: &Path,
) -> std::io::Result<Vec<String>> {
    let urls = setting.backends.iter().map(|(address, _)| format!("http://{address}"));
    let urls: Vec<_> = urls.collect();
    let cache_aware = format!(
        "--host {} --port {} --prometheus-host {} --prometheus-port {} --worker-urls {} \
         --worker-startup-check-interval 1 \
         --policy cache_aware --balance-abs-threshold {} --balance-rel-threshold 1.25",
        listen.ip(),
        listen.port(),
        metrics.ip(),
        metrics.port(),
        urls.join(" "),
        contender.balance.unwrap_or(USUAL_BALANCE),
    );
    let line = match contender.program {
        Program::Tailwise => {
            let backends =
                urls.iter().enumerate().map(|(at, url)| format!("backends.e{at}.url = '{url}'\n"));
            let cluster =
                setting.redis.map(|address| format!("cluster.redis = 'redis://{address}'\n"));
            std::fs::write(
                folder.join("tailwise.toml"),
                backends.chain(cluster).collect::<String>(),
            )?;
            format!(
                "serve --config tailwise.toml --listen {listen} --admin-listen {metrics} --slo ttft={}us,tpot={}us",
                setting.slo.ttft.as_micros(),
                setting.slo.tpot.as_micros(),
            )
        }
        Program::Nginx => {
            std::fs::write(folder.join("nginx.conf"), nginx(setting, listen))?;
            "-p ./ -e stderr -c nginx.conf".into()
        }
        Program::Haproxy => {
            std::fs::write(folder.join("haproxy.cfg"), haproxy(setting, listen))?;
            "-db -f haproxy.cfg".into()
        }
        Program::Smg => format!(
            "launch {cache_aware} --log-level warn --load-monitor-interval 1 \
             --disable-tokenizer-autoload"
        ),
        Program::VllmRouter => format!("{cache_aware} --log-level warning"),
        Program::SglangRouter => format!("launch {cache_aware} --log-level warn"),
    };
    Ok(line.split(' ').map(String::from).collect())
}

/// No upstream keep-alive: llama.cpp closes after a stream, and nginx does not retry a POST.
fn nginx(setting: &Setting, listen: SocketAddr) -> String {
    let servers = servers(setting, |address, weight, slots| {
        format!("server {address} weight={weight} max_conns={slots} max_fails=0;")
    });
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{ worker_connections 8192; }}
        http {{
            access_log off; {temp_paths}
            client_max_body_size 16m; client_body_buffer_size 1m;
            upstream engines {{ least_conn; {servers} }}
            server {{
                listen {listen} backlog=4096;
                location / {{
                    proxy_pass http://engines;
                    proxy_http_version 1.1; proxy_buffering off; proxy_read_timeout 1h;
                }}
            }}
        }}\n"
    )
}

fn haproxy(setting: &Setting, listen: SocketAddr) -> String {
    let servers = servers(setting, |address, weight, slots| {
        format!("server engine{} {address} weight {weight} maxconn {slots}", address.port())
    });
    format!(
        "global
            nbthread 1
            maxconn 4096
        listen engines
            mode http
            bind {listen}
            option http-no-delay
            option http-server-close
            balance leastconn
            timeout connect 10s
            timeout client 1h
            timeout server 1h
            timeout queue 1h
            {servers}\n"
    )
}

fn servers(setting: &Setting, line: impl Fn(SocketAddr, f64, u32) -> String) -> String {
    let cost = |profile| seconds_of_work(profile, setting.trace);
    let least = setting.backends.iter().map(|(_, it)| cost(it)).fold(f64::INFINITY, f64::min);
    let lines = setting.backends.iter().map(|(address, profile)| {
        line(*address, (TOP_WEIGHT * least / cost(profile)).ceil(), profile.slots)
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// How long the engine would take over the whole trace, with no cache.
fn seconds_of_work(profile: &Profile, trace: &Trace) -> f64 {
    let shared_ms = profile.base_ms / f64::from(profile.slots.min(TYPICAL_BATCH));
    let seconds = trace.calls.iter().map(|call| {
        let (input, output) = (f64::from(call.input_tokens), f64::from(call.output_tokens));
        let own_ms = profile.per_sequence_ms + profile.per_1k_context_ms * input / 1e3;
        input / profile.prefill_tokens_per_s + output * (shared_ms + own_ms) / 1e3
    });
    seconds.sum()
}
