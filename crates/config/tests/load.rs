#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::time::Duration;

use tailwise_config::{BackendUrl, Config, Error, Flags, TokenizerSource};
use tailwise_core::{EngineKind, Policy};

const BACKEND: &str = "[backends.a]\nurl = \"http://a:1\"\n";

const FULL: &str = r#"data_dir = "data"
[slo]
ttft = "12.5ms"
e2e = "9s"
[limits]
max_body = "1MiB"
[backends.big]
url = "https://gpu1/llm/v1/"
api_key = "file:key"
[backends.desk]
url = "http://gpu2:11434"
slots = 1
[models."qwen2.5"]
backends = { big = "Qwen/Qwen2.5", desk = { model = "qwen2.5:7b", context = 8192 } }
tokenizer = "Qwen/Qwen2.5"
slo = { tpot = "50ms", e2e = "off" }
policy = "prefix"
on_overload = "defer"
"#;

fn load_with(text: impl AsRef<[u8]>, flags: &Flags) -> Result<Config, Error> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("key"), "\u{feff}sk-secret\r\n").unwrap();
    std::fs::write(folder.path().join("t.toml"), text).unwrap();
    Config::load(&folder.path().join("t.toml"), flags)
}

fn load(text: impl AsRef<[u8]>) -> Result<Config, Error> {
    load_with(text, &Flags::default())
}

#[test]
fn a_full_file_loads_as_typed_on_unix_or_windows() {
    for text in [FULL.to_owned(), format!("\u{feff}{}", FULL.replace('\n', "\r\n"))] {
        let config = load(text).unwrap();
        assert!(config.data_dir.is_absolute() && config.data_dir.ends_with("data"));
        assert_eq!(config.limits.max_body, 1 << 20);
        let big = &config.backends[0];
        assert_eq!((big.url.tls, big.url.port, big.url.base_path.as_str()), (true, 443, "/llm"));
        assert_eq!(big.api_key.as_ref().unwrap().expose(), "sk-secret");
        assert!(!format!("{config:?}").contains("sk-secret"));
        let model = &config.models[0];
        assert_eq!(model.member(&config.backends[1]).unwrap().context, Some(8192));
        assert_eq!(model.routing.policy, Policy::Prefix);
        assert_eq!(model.routing.tokenizer, Some(TokenizerSource::Hub("Qwen/Qwen2.5".into())));
        assert_eq!(model.routing.slo.ttft, Some(Duration::from_micros(12_500)));
        assert_eq!(model.routing.slo.tpot, Some(Duration::from_millis(50)));
        assert_eq!(model.routing.slo.e2e, None);
        assert_eq!(config.routing.slo.e2e, Some(Duration::from_secs(9)));
    }
}

#[test]
fn flags_beat_the_file_key_by_key() {
    let flags = Flags {
        slo: "tpot=1s, percentile=95".parse().unwrap(),
        data_dir: Some("elsewhere".into()),
        ..Flags::default()
    };
    let config = load_with(FULL, &flags).unwrap();
    let slo = config.models[0].routing.slo;
    assert_eq!(slo.ttft, Some(Duration::from_micros(12_500)));
    assert_eq!((slo.tpot, slo.percentile), (Some(Duration::from_secs(1)), 95.0));
    assert_eq!(config.data_dir, Path::new("elsewhere"));
}

#[test]
fn a_bad_experiment_gets_the_key_and_the_fix() {
    let good = "[backends.b]\nurl = 'http://b:1'\n[experiments.x]\nmodel = 'm:latest'\ncontrol = 'p'\n\
                arms.p = { backends = ['a'], share = 0.8 }\narms.c = { backends = ['b'], share = 0.2 }\n";
    let experiment = &load(format!("{BACKEND}{good}")).unwrap().experiments[0];
    assert_eq!((&*experiment.model, &*experiment.arms[0].name), ("m", "p"));
    let twin = good[good.find("[exp").unwrap()..].replace(".x", ".y") + "[experiments.x]";
    for (from, to, expected) in [
        ("0.2", "0.3", "line 8: experiments.x.arms: the shares add up to 1.100"),
        ("0.2", "20", "line 9: experiments.x.arms.c.share: write a number from 0 to 1"),
        ("0.2", "nan", "arms.c.share: write a number"),
        (", share = 0.2", "", "arms.c.share: write one of share and shadow"),
        ("share = 0.2", "shadow = 0.2", "the shares add up to 0.800"),
        ("share = 0.8", "shadow = 0.8", "a shadow experiment has two"),
        ("0.2", "0.2, max_concurrency = 1", "only a shadow has this"),
        ("['b']", "['a']", "has \"a\" too"),
        ("['b']", "['B']", "no backend \"B\"; write b"),
        ("['b']", "[]", "name at least one"),
        ("= 'p'", "= 'prod'", "line 7: experiments.x.control: no such arm"),
        ("arms.c", "arms.'\u{e9}'", "goes into a header"),
        ("arms.c", "#", "write from 2 to 8 arms"),
        ("control", "metric = 'p99'\ncontrol", "is not one of: slo_attainment, ttft"),
        ("control", "may_differ = ['gpu']\ncontrol", "x.may_differ: \"gpu\" is not one of"),
        ("control", "tenants = ['t']\ncontrol", "experiments.x.tenants: name some"),
        ("control", "guardrail = false\ncontrol", "or \"off\""),
        ("control", "margin = 0\ncontrol", "margin: must be above zero"),
        ("[exp", "[models.m]\nbackends.a = 'm'\n[exp", "the model has no backend \"b\""),
        ("[experiments.x]", &twin, "\"x\" runs on this model too"),
    ] {
        let error = load(format!("{BACKEND}{}", good.replace(from, to))).unwrap_err().to_string();
        assert!(error.contains(expected), "{to}: {error}");
    }
}

#[test]
fn a_bad_file_gets_the_line_the_key_and_the_fix() {
    for (tail, expected) in [
        ("slot = 1", "line 3: backends.a.slot: unknown key; write slots"),
        ("slots = 0", "line 3: backends.a.slots: write a whole number from 1"),
        ("slots = \"2\"", "line 3: backends.a.slots: write a whole number"),
        ("engine = \"mlx\"", "line 3: backends.a.engine: \"mlx\" is not one of: vllm"),
        (
            "api_key = \"env:TAILWISE_UNSET\"",
            "line 3: backends.a.api_key: the environment variable",
        ),
        ("url = \"http://b:1\"", "line 3: url: it is written twice"),
        ("[models.m]\n[models.n]\nfallback = 'm'\n[models.m]", "line 6: m: it is written twice"),
        ("[backends.b]\nslots = 1", "line 3: backends.b: add the missing key url"),
        ("[backends.b]\nurl = \"b:8000\"", "line 4: backends.b.url: write a URL such as"),
        ("[backends.b]\nurl = \"http://A:1/v1\"", "line 4: backends.b.url: \"a\" has the same URL"),
        ("[slo]\nttft = 2", "line 4: slo.ttft: invalid type: integer, expected a duration in"),
        ("[slo]\nttft = 2s", "line 4: slo.ttft: not valid TOML"),
        ("[slo]\npercentile = 0.99", "line 4: slo.percentile: write the percentile as a number"),
        ("[limits]\nmax_body = \"big\"", "line 4: limits.max_body: write a size"),
        ("[limits]\nqueue_timeout = \"0s\"", "line 4: limits.queue_timeout: must be longer than"),
        ("[admin]\nlisten = \"0.0.0.0:1\"", "line 4: admin.listen: 0.0.0.0:1 is not loopback; set"),
        ("[cluster]\nredis = 'h:hunter2'", "line 4: cluster.redis: write a URL such as"),
        ("[cluster]\nnamespace = 'x'", "line 3: cluster: add the missing key redis"),
        ("[cluster]\nredis = 'rediss://h#insecure'", "line 4: cluster.redis: the certificate is"),
        ("[cluster]\nredis = 'redis://h'\ntls.ca = 'x'", "line 5: cluster.tls: the URL is not"),
        ("[cluster]\nredis = 'redis://h'\nnamespace = ''", "line 5: cluster.namespace: use 1 to"),
        ("[tracing]\notlp = 'h:4318'", "line 4: tracing.otlp: write a URL such as"),
        ("[tracing]\notlp = 'http://h'\nsample = 2", "line 5: tracing.sample: write a number"),
        ("[tracing]\notlp = 'http://h'\nheaders.'a b' = 'hunter2'", "this is no header's name"),
        ("discover = 'consul'", "line 3: backends.a.discover: write \"dns\" or"),
        ("discover = 'file:x'", "line 2: backends.a.url: the file gives the URLs"),
        ("[backends.b]\ndiscover = 'file:nope'", "line 4: backends.b.discover: cannot read"),
        ("[tenants.t]\nweight = 2", "line 3: tenants.t: add the missing key keys"),
        ("[tenants]\nt = 'hunter2'", "line 4: tenants.t: expected a [tenants.NAME] table"),
        ("[tenants.t]\nkeys = 'hunter2'", "line 4: tenants.t.keys: write a list"),
        ("[tenants.t]\nkeys = ['sha256:12']", "line 4: tenants.t.keys: write 64 hex digits"),
        ("[tenants.t]\nkeys = ['a']\nweight = 0", "line 5: tenants.t.weight: write a number"),
        ("[tenants.t]\nkeys = ['a']\nweight = nan", "line 5: tenants.t.weight: write a number"),
        ("[tenants]\nt.keys = ['a']\nu.keys = ['a']", "line 5: tenants.u.keys: \"t\" has one of"),
        (
            "[tenants.t]\nkeys = []\non_overload = 'reject'\nslo.ttft = 'off'",
            "line 5: tenants.t.on_overload: \"reject\" needs",
        ),
        ("tls.ca = 'ca.pem'", "line 3: backends.a.tls: the URL is plain http"),
        ("[models.m]\nbackends = { b = \"m\" }", "line 4: models.m.backends.b: no such backend"),
        ("[models.m]\nbackends.a = { contxt = 1 }", "line 4: models.m.backends.a.contxt: unknown"),
        ("[models.m]\ntokenizer = \"./nope\"", "line 4: models.m.tokenizer: there is no tokenizer"),
        ("[models.qwen2.5]", "A model name with a dot needs quotes"),
    ] {
        let error = load(format!("{BACKEND}{tail}\n")).unwrap_err().to_string();
        assert!(error.contains(expected), "{tail}\n{error}");
    }
}

#[test]
fn an_open_listener_must_be_asked_for() {
    let error = load(format!("listen = \"0.0.0.0:1\"\n{BACKEND}")).unwrap_err().to_string();
    assert!(error.contains("line 1: listen:") && error.contains("auth = \"none\""), "{error}");
    assert!(load(format!("listen = \"0.0.0.0:1\"\nauth = \"none\"\n{BACKEND}")).is_ok());
}

#[test]
fn errors_never_repeat_a_secret() {
    for tail in [
        "api_key = 31337",
        "api_key = sk-31337",
        "api_key = \"31337\\n1\"",
        "apikey = \"31337\"",
        "[backends.b]\nurl = \"http://u:31337@b\"",
    ] {
        let error = load(format!("{BACKEND}{tail}\n")).unwrap_err().to_string();
        assert!(!error.contains("31337"), "{error}");
    }
}

#[test]
fn every_spelling_of_a_url_means_the_same_backend() {
    let plain: BackendUrl = "http://gpu1:8000".parse().unwrap();
    for text in ["http://gpu1:8000/", "http://gpu1:8000/v1", "HTTP://GPU1:8000/v1/"] {
        assert_eq!(text.parse(), Ok(plain.clone()));
    }
    assert_eq!("http://[::1]:80".parse::<BackendUrl>().unwrap().host, "::1");
    for text in ["ftp://a", "http://", "http://a:99999", "http://a:x"] {
        assert!(text.parse::<BackendUrl>().is_err(), "{text}");
    }
}

#[test]
fn a_damaged_file_loads_or_points_at_one_of_its_lines() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..500 {
        let mut bytes = FULL.as_bytes().to_vec();
        let at = rng.usize(..bytes.len());
        bytes[at] = *rng.choice(b"\"'=[]{}.,#0x \\").unwrap();
        match load(&bytes) {
            Ok(config) => assert!(!config.backends.is_empty()),
            Err(error) => assert!(matches!(error, Error::Invalid { line: 1..=19, .. }), "{error}"),
        }
    }
}

#[test]
fn a_provider_is_known_by_its_address_and_called_at_its_own_path() {
    for (url, target, key_header) in [
        ("https://api.openai.com", "/v1/models", None),
        ("https://openrouter.ai/api", "/api/v1/models", None),
        ("https://api.anthropic.com/v1/", "/v1/models", Some("x-api-key")),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "/v1beta/openai/models", None),
        (
            "https://a.openai.azure.com/openai/deployments/d?v=1",
            "/openai/deployments/d/models?v=1",
            Some("api-key"),
        ),
    ] {
        let config = load(format!("[backends.a]\nurl = '{url}'\napi_key = 'k'")).unwrap();
        let backend = &config.backends[0];
        assert_eq!(backend.engine, Some(EngineKind::Hosted), "{url}");
        assert_eq!(backend.url.target("/v1/models"), target);
        assert_eq!(backend.api_key_header.as_ref().map(|header| header.as_str()), key_header);
    }
    assert_eq!(
        load("backends.a.url = 'https://myopenrouter.ai'").unwrap().backends[0].engine,
        None
    );
}

#[test]
fn parameters_and_aliases_that_could_not_be_enforced_are_refused() {
    for (lines, fix) in [
        ("forward_headers = ['x-title']", "gets the clients' headers anyway"),
        ("[backends.b]\nurl = 'http://b?key=1'", "give a key as api_key"),
        ("api_key_header = 'x-api-key'", "add api_key"),
        ("api_key = 'k'\napi_key_header = 'x-api-key: k'", "name alone"),
        ("[models.m]\ndefaults.stream = true", "routing depends on"),
        ("[models.m]\nremove = ['messages']", "routing depends on"),
        ("[models.m]\nremove = ['Seed']", "lower case"),
        ("[models.m]\ncaps.max_tokens = '100'", "whole number"),
        ("[models.m]\ncaps.top_p = 0.5\ndefaults.top_p = 0.9", "over its cap"),
        ("[models.m]\naliases = ['n']\n[models.n]", "already names the model \"n\""),
    ] {
        let error = load(format!("{BACKEND}{lines}")).unwrap_err().to_string();
        assert!(error.contains(fix), "{error}");
    }
}
