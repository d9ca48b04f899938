//! How each program is configured. Peers are told the truth about the engines; tailwise is not.

use std::net::SocketAddr;
use std::path::Path;

use serde_json::json;
use tailwise_emulator::Profile;
use tailwise_workload::Call;

use crate::contender::{Contender, Program, Programs};
use crate::score::Slo;

/// The batch at which engines' speeds are compared.
const TYPICAL_BATCH: u32 = 8;
const TOP_WEIGHT: f64 = 100.0;
const USUAL_BALANCE: u32 = 4;
/// In the engines' formula, a prefill token this deep costs twice the first.
const DOUBLING_DEPTH_TOKENS: f64 = 32_000.0;

pub struct Setting<'a> {
    pub backends: Vec<(SocketAddr, Profile)>,
    /// Typical traffic, by which the balancers' weights are set.
    pub calls: &'a [Call],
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
        Program::Tailwise | Program::Baseline => {
            let backends =
                urls.iter().enumerate().map(|(at, url)| format!("backends.e{at}.url = '{url}'\n"));
            let cluster =
                setting.redis.map(|address| format!("cluster.redis = 'redis://{address}'\n"));
            std::fs::write(
                folder.join("tailwise.toml"),
                backends.chain(cluster).collect::<String>(),
            )?;
            let policy = if contender.prefix { " --policy prefix" } else { "" };
            format!(
                "serve --config tailwise.toml --listen {listen} --admin-listen {metrics} --slo ttft={}us,tpot={}us{policy}",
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
        Program::VllmRouter => {
            let programs =
                contender.programs.map(|it| program_scheduling(it, setting.backends[0].1));
            format!("{cache_aware} --log-level warning{}", programs.unwrap_or_default())
        }
        Program::SglangRouter => format!("launch {cache_aware} --log-level warn"),
    };
    Ok(line.split(' ').map(String::from).collect())
}

/// It takes one calibration for all engines.
fn program_scheduling(programs: Programs, engine: Profile) -> String {
    let prefill_s_per_1k = 1e3 / engine.prefill_tokens_per_s;
    let mut config = match programs {
        Programs::Default => json!({}),
        Programs::Calibrated => json!({
            "global_queue": true,
            "binding_strategy": "reasoning_token_balance",
            "token_capacity_per_dp_rank": engine.kv_tokens,
            "prefill_cost_model": {
                "intercept_seconds": engine.base_ms / 1e3,
                "linear_seconds_per_1k_tokens": prefill_s_per_1k,
                "quadratic_seconds_per_1k_tokens_squared":
                    prefill_s_per_1k * 1e3 / (2.0 * DOUBLING_DEPTH_TOKENS),
            },
            "decode_throughput_model": {
                "fixed_step_seconds": engine.base_ms / 1e3,
                "batch_step_seconds_per_request": engine.per_sequence_ms / 1e3,
                "context_step_seconds_per_token": engine.per_1k_context_ms / 1e6,
            },
        }),
    };
    // So that it takes each `x-session-id` for a program.
    config["program_scheduling_enable_key"] = "auto".into();
    format!(" --enable-program-scheduling --program-scheduling-config-json {config}")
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
    let cost = |profile| seconds_of_work(profile, setting.calls);
    let least = setting.backends.iter().map(|(_, it)| cost(it)).fold(f64::INFINITY, f64::min);
    let lines = setting.backends.iter().map(|(address, profile)| {
        line(*address, (TOP_WEIGHT * least / cost(profile)).ceil(), profile.slots)
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// How long the engine would take over the calls, with no cache.
fn seconds_of_work(profile: &Profile, calls: &[Call]) -> f64 {
    let shared_ms = profile.base_ms / f64::from(profile.slots.min(TYPICAL_BATCH));
    let seconds = calls.iter().map(|call| {
        let (input, output) = (f64::from(call.input_tokens), f64::from(call.output_tokens));
        let own_ms = profile.per_sequence_ms + profile.per_1k_context_ms * input / 1e3;
        input / profile.prefill_tokens_per_s + output * (shared_ms + own_ms) / 1e3
    });
    seconds.sum()
}
