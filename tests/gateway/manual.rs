//! Checks the manual against the binary. CONTRIBUTING.md explains the marks that are read here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const CONFIG: &str = "tailwise.toml";

/// Every shell block that this file does not run, as its page and what it needs, with a count.
/// `tests/real/test_manual.py` runs those that need `engines`.
const NOT_RUN: [(&str, &str, usize); 11] = [
    ("how-to/capacity.md", "hub", 1),
    ("how-to/deploy.md", "cargo", 2),
    ("how-to/deploy.md", "wheel", 1),
    ("how-to/deploy.md", "docker", 1),
    ("how-to/deploy.md", "openssl", 1),
    ("how-to/deploy.md", "systemd", 1),
    ("how-to/kubernetes.md", "kubernetes", 4),
    ("how-to/verify.md", "models", 1),
    ("start/clients.md", "client", 3),
    ("start/quickstart.md", "download", 2),
    ("start/quickstart.md", "engines", 10),
];

/// The engines of the how-tos: an address, and the flags of the emulated engine that stands in.
const ENGINES: [(&str, &str); 4] = [
    ("http://gpu1:8000", "--profile vllm-4090 --model Qwen/Qwen3-8B-AWQ"),
    ("http://gpu2:8080", "--profile llamacpp-4090 --model Qwen3-8B-Q4_K_M.gguf"),
    ("http://gpu3:11434", "--profile ollama-l40s --model qwen3:8b"),
    ("http://gpu4:8000", "--profile vllm-5090 --model Qwen/Qwen3-8B-AWQ"),
];

type Names = BTreeSet<String>;

struct Page {
    path: PathBuf,
    /// The lines outside code blocks.
    prose: Vec<String>,
    blocks: Vec<Block>,
}

struct Block {
    language: String,
    /// What follows the language, which renderers do not show.
    mark: String,
    text: String,
}

impl Page {
    fn named(name: &str) -> Self {
        Self::read(Path::new(ROOT).join("docs").join(name))
    }

    fn read(path: PathBuf) -> Self {
        let text = fs::read_to_string(&path).unwrap();
        let (mut lines, mut prose, mut blocks) = (text.lines(), Vec::new(), Vec::new());
        while let Some(line) = lines.next() {
            let Some(info) = line.strip_prefix("```") else {
                prose.push(line.to_owned());
                continue;
            };
            let (language, mark) = info.split_once(' ').unwrap_or((info, ""));
            let body = lines.by_ref().take_while(|line| *line != "```");
            let text = body.flat_map(|line| [line, "\n"]).collect();
            blocks.push(Block { language: language.into(), mark: mark.into(), text });
        }
        Self { path, prose, blocks }
    }

    fn name(&self) -> &str {
        let path = self.path.strip_prefix(ROOT).unwrap();
        path.strip_prefix("docs").unwrap_or(path).to_str().unwrap()
    }

    fn links(&self) -> impl Iterator<Item = &str> {
        let targets = self.prose.iter().flat_map(|line| line.split("](").skip(1));
        targets.map(|rest| rest.split(')').next().unwrap()).filter(|link| !link.contains("://"))
    }

    /// As GitHub makes them from headings.
    fn anchors(&self) -> Names {
        let is_kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
        let headings = self.prose.iter().filter(|line| line.starts_with('#'));
        let titles = headings.map(|line| line.trim_start_matches('#').trim().to_lowercase());
        titles.map(|title| title.replace(' ', "-").chars().filter(is_kept).collect()).collect()
    }

    /// For each table under `<!-- KIND: A, B -->`, its scopes and the code in its first column.
    fn tables(&self, kind: &str) -> Vec<(Vec<&str>, Vec<&str>)> {
        let opening = format!("<!-- {kind}");
        let tables = self.prose.iter().enumerate().filter_map(|(at, line)| {
            let scopes = line.strip_prefix(&opening)?.strip_suffix("-->")?.trim_matches([':', ' ']);
            let rows = self.prose[at + 1..].iter().take_while(|row| row.starts_with('|')).skip(2);
            let cells = rows.map(|row| row.split(" | ").next().unwrap());
            let code = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
            Some((scopes.split(", ").collect(), code.collect()))
        });
        tables.collect()
    }

    fn names(&self, kind: &str) -> Names {
        self.tables(kind).into_iter().flat_map(|(_, names)| names).map(String::from).collect()
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn texts_under(folder: &str) -> Vec<String> {
    let files = files_under(&Path::new(ROOT).join(folder));
    files.iter().filter_map(|path| fs::read_to_string(path).ok()).collect()
}

fn manual() -> Vec<Page> {
    let files = files_under(&Path::new(ROOT).join("docs")).into_iter();
    files.filter(|path| path.extension().is_some_and(|end| end == "md")).map(Page::read).collect()
}

fn all_pages() -> Vec<Page> {
    let at_root = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"];
    let at_root = at_root.map(|name| Page::read(Path::new(ROOT).join(name)));
    at_root.into_iter().chain(manual()).collect()
}

#[track_caller]
fn assert_documented(real: &Names, documented: &Names) {
    let missing: Vec<_> = real.difference(documented).collect();
    let stale: Vec<_> = documented.difference(real).collect();
    assert!(!real.is_empty(), "the test no longer finds what the binary has");
    assert!(
        missing.is_empty() && stale.is_empty(),
        "not in the manual: {missing:?}\nonly in the manual: {stale:?}"
    );
}

#[test]
fn links_and_anchors_resolve() {
    let mut broken = Vec::new();
    for page in all_pages() {
        for link in page.links() {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let resolves = target.exists()
                && (anchor.is_empty() || Page::read(target).anchors().contains(anchor));
            if !resolves {
                broken.push(format!("{}: {link}", page.name()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = Page::read(Path::new(ROOT).join("README.md"));
    for page in manual() {
        let path = format!("docs/{}", page.name());
        assert!(readme.links().any(|link| link == path), "the README does not link to {path}");
    }
}

#[test]
fn the_pages_that_comments_name_exist() {
    for text in ["benches", "config", "crates", "deploy"].into_iter().flat_map(texts_under) {
        let words = text.split(|c: char| !c.is_alphanumeric() && !"/-_.".contains(c));
        for path in words.map(|word| word.trim_end_matches('.')) {
            if path.starts_with("docs/") && path.ends_with(".md") {
                assert!(Path::new(ROOT).join(path).exists(), "there is no {path}");
            }
        }
    }
}

/// Every command that can be run, such as `plan size`, with the flags in its help.
fn commands_under(sandbox: &Sandbox, command: &str) -> BTreeMap<String, Names> {
    let help = sandbox.run(&format!("{command} -h"), 0);
    let entries = |heading: &str| {
        let lines = help.lines().skip_while(|line| *line != heading).skip(1);
        let lines = lines.take_while(|line| line.is_empty() || line.starts_with(' '));
        let words = lines.filter_map(|line| line.split_whitespace().next());
        words.filter(|word| *word != "help").map(String::from).collect::<Vec<_>>()
    };
    let mut commands = BTreeMap::new();
    for name in entries("Commands:") {
        commands.extend(commands_under(sandbox, format!("{command} {name}").trim()));
    }
    let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap();
    if !usage.contains("<COMMAND>") {
        let flags = entries("Options:").into_iter().filter(|word| word.starts_with("--"));
        commands.insert(command.to_owned(), flags.collect());
    }
    commands
}

#[test]
fn the_tables_of_commands_and_flags_match_the_help() {
    let page = Page::named("reference/commands.md");
    let commands = commands_under(&Sandbox::new(), "");
    let without_arguments = |usage: &String| {
        let words = usage.split(' ').take_while(|word| word.starts_with(char::is_lowercase));
        words.collect::<Vec<_>>().join(" ")
    };
    let listed = page.names("commands").iter().map(without_arguments).collect();
    assert_documented(&commands.keys().cloned().collect(), &listed);

    let (mut real, mut documented) = (Names::new(), Names::new());
    for (command, flags) in &commands {
        real.extend(flags.iter().map(|flag| format!("{command} {flag}")));
        let covers = |scope: &&str| {
            scope.strip_suffix('*').map_or(scope == command, |start| command.starts_with(start))
        };
        for (_, usages) in page.tables("flags").iter().filter(|table| table.0.iter().any(covers)) {
            let flags = usages.iter().map(|usage| usage.split(' ').next().unwrap());
            documented.extend(flags.map(|flag| format!("{command} {flag}")));
        }
    }
    assert_documented(&real, &documented);
}

/// Every key under `prefix`. The error for an unknown key lists those that its table takes.
fn keys_under(sandbox: &Sandbox, prefix: &str) -> Names {
    sandbox.write(CONFIG, &format!("{prefix}zzzzzzzzzzzz = 1\n"));
    let error = sandbox.run(&format!("check --offline --config {CONFIG}"), 1);
    let Some((_, list)) = error.split_once("unknown key; use one of: ") else {
        return Names::new();
    };
    let mut keys = Names::new();
    for key in list.split(['.', '\n']).next().unwrap().split(", ") {
        let mut inner = keys_under(sandbox, &format!("{prefix}{key}."));
        if inner.is_empty() {
            inner = keys_under(sandbox, &format!("{prefix}{key}.NAME."));
        }
        if inner.is_empty() {
            keys.insert(format!("{prefix}{key}"));
        }
        keys.append(&mut inner);
    }
    keys
}

#[test]
fn the_tables_of_config_keys_match_the_parser() {
    let real = keys_under(&Sandbox::new(), "");
    let mut documented = Names::new();
    for (scopes, keys) in Page::named("reference/configuration.md").tables("keys") {
        for scope in scopes {
            let paths = keys.iter().map(|key| format!("{scope}.{key}"));
            documented.extend(paths.map(|path| path.trim_start_matches('.').to_owned()));
        }
    }
    // A row may also name a whole table, such as a model's `slo`, whose keys are listed elsewhere.
    documented.retain(|path| !real.iter().any(|key| key.starts_with(&format!("{path}."))));
    assert_documented(&real, &documented);
}

/// The names come from the source, because no scrape has them all: some need a Redis.
#[test]
fn the_tables_of_metrics_match_the_gateway() {
    let mut real = Names::new();
    for text in texts_under("crates/gateway/src") {
        let ends = text.split("\"tailwise_").skip(1).map(|rest| rest.split('"').next().unwrap());
        real.extend(ends.map(|end| format!("tailwise_{end}")));
    }
    assert_documented(&real, &Page::named("reference/metrics.md").names("metrics"));
}

#[test]
fn the_tables_of_admin_routes_and_journal_columns_match_the_gateway() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let mut routes = Names::new();
    for (path, item) in gateway.admin_json("/api/openapi.json")["paths"].as_object().unwrap() {
        let methods = item.as_object().unwrap().keys();
        routes.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    assert_documented(&routes, &Page::named("reference/api.md").names("admin routes"));

    gateway.call(&chat("Hi")).served_by();
    let columns = gateway.records(1)[0].as_object().unwrap().keys().cloned().collect();
    assert_documented(&columns, &Page::named("reference/data.md").names("columns"));
}

/// The config that the fleet's how-to writes, and that the other how-tos add to.
fn fleet_config() -> String {
    let mut blocks = Page::named("how-to/fleet.md").blocks.into_iter();
    blocks.find(|block| block.mark == "save").unwrap().text
}

#[test]
fn every_toml_example_loads() {
    let sandbox = Sandbox::new().env("PAID_KEY", "a").env("REDIS_URL", "redis://127.0.0.1:1");
    let sandbox = sandbox.env("ADMIN_TOKEN", "b").env("READ_TOKEN", "c");
    let sandbox = sandbox.env("LEGAL_KEY", "d").env("NIGHTLY_KEY", "e");
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    sandbox.write("api.pem", &identity.cert.pem());
    sandbox.write("api.key", &identity.signing_key.serialize_pem());
    sandbox.write("search.key", "tw-example\n");
    sandbox.write("desks.txt", "http://127.0.0.1:2\n");
    for page in all_pages() {
        let mut saved = fleet_config();
        for block in page.blocks.iter().filter(|block| block.language == "toml") {
            let config = match block.mark.as_str() {
                "foreign" => continue,
                "save" => {
                    saved = block.text.clone();
                    saved.clone()
                }
                "append" => format!("{saved}\n{}", block.text),
                "" => format!("{}\n[backends.some]\nurl = \"http://127.0.0.1:1\"\n", block.text),
                mark => panic!("{}: unknown mark {mark:?}", page.name()),
            };
            sandbox.write(CONFIG, &config);
            let mut check = sandbox.spawn(&format!("check --offline --config {CONFIG}"));
            assert_eq!(check.exit_code(), Some(0), "{}:\n{config}", page.name());
        }
    }
}

#[test]
fn the_commands_that_are_not_run_are_listed() {
    let mut found = BTreeMap::new();
    let pages = manual();
    let is_guide = |page: &&Page| ["start/", "how-to/"].iter().any(|f| page.name().starts_with(f));
    for page in pages.iter().filter(is_guide) {
        let is_followed = FOLLOWED.contains(&page.name());
        for block in page.blocks.iter().filter(|block| block.language == "sh") {
            if !is_followed || !block.mark.is_empty() {
                let need = block.mark.trim_start_matches("needs=");
                *found.entry((page.name(), need)).or_insert(0) += 1;
            }
        }
    }
    assert_eq!(found, NOT_RUN.iter().map(|&(page, need, count)| ((page, need), count)).collect());
}

/// The pages that a test below follows.
const FOLLOWED: [&str; 9] = [
    "how-to/batch.md",
    "how-to/budgets.md",
    "how-to/capacity.md",
    "how-to/chargeback.md",
    "how-to/compare.md",
    "how-to/experiments.md",
    "how-to/fleet.md",
    "how-to/operate.md",
    "how-to/tenants.md",
];

/// Someone who follows a how-to, with emulated engines and free ports in place of its addresses.
struct Reader {
    gateway: Gateway,
    /// What the page says, and what is run in its place.
    replacements: Vec<(&'static str, String)>,
    _engines: Vec<Process>,
}

impl Reader {
    /// Starts the gateway of the fleet's how-to, and then does what `page` says, in order.
    fn follow(page: &str) -> Self {
        assert!(FOLLOWED.contains(&page));
        let reader = Self::with_fleet();
        for block in Page::named(page).blocks {
            match (block.language.as_str(), block.mark.as_str()) {
                ("sh", "") => reader.run(&block.text),
                ("toml", "append") => {
                    reader.run(&format!("cat >> {CONFIG} <<'END'\n\n{}END", block.text));
                }
                _ => {}
            }
        }
        reader
    }

    fn with_fleet() -> Self {
        let sandbox = Sandbox::new();
        let (mut config, mut engines, mut replacements) = (fleet_config(), Vec::new(), Vec::new());
        for (address, flags) in ENGINES {
            let engine = sandbox.spawn(&format!("emulate {flags} --speed 50 --listen 127.0.0.1:0"));
            let url = engine.wait_for("tailwise serve --backend ");
            config = config.replace(address, &url);
            replacements.push((address, url));
            engines.push(engine);
        }
        sandbox.write(CONFIG, &config);
        let gateway = Gateway::launch(sandbox, &format!("serve --config {CONFIG}"));
        gateway.wait_for_fleet();
        replacements.extend([
            ("http://127.0.0.1:8099", format!("http://{}", gateway.api)),
            ("tailwise admin ", format!("tailwise admin --url http://{} ", gateway.admin)),
            ("tailwise tenant ", format!("tailwise tenant --url http://{} ", gateway.admin)),
            ("tailwise batch ", format!("tailwise batch --url http://{} ", gateway.api)),
            ("key create ", format!("key create --url http://{} ", gateway.admin)),
            ("key list ", format!("key list --url http://{} ", gateway.admin)),
            // The same benchmarks, with less load.
            ("tailwise bench --url", "tailwise bench --requests 20 --url".into()),
            ("--concurrency", "--input 64 --output 8 --concurrency".into()),
            ("--search", "--input 64 --output 8 --repeats 1 --search".into()),
            // `with_fleet` has run this one.
            ("tailwise serve --config tailwise.toml\n", String::new()),
        ]);
        Self { gateway, replacements, _engines: engines }
    }

    fn run(&self, script: &str) {
        let replace = |text: String, (from, to): &(&str, String)| text.replace(from, to);
        let script = self.replacements.iter().fold(script.to_owned(), replace);
        for address in script.split("://").skip(1) {
            let is_ours = |(_, to): &(&str, String)| {
                let (_, ours) = to.split_once("://").unwrap_or_default();
                !ours.is_empty() && address.starts_with(ours.trim())
            };
            assert!(self.replacements.iter().any(is_ours), "no stand-in for a URL in:\n{script}");
        }
        assert!(!script.contains("tailwise serve"), "this would never end:\n{script}");
        assert_eq!(self.gateway.sandbox.shell(&script).exit_code(), Some(0), "{script}");
        wait_until("the journal has every request", || {
            self.gateway.metric("journal_records_total") >= self.gateway.metric("requests_total")
        });
    }
}

#[test]
fn the_how_to_for_a_fleet_serves_one_name() {
    let Reader { gateway, .. } = &Reader::follow("how-to/fleet.md");
    assert!(gateway.metric("requests_total model=qwen3-8b outcome=ok") > 0.0);
}

#[test]
fn the_how_to_for_tenants_caps_one() {
    let Reader { gateway, .. } = &Reader::follow("how-to/tenants.md");
    assert_eq!(gateway.metric("tenant_max_concurrency tenant=search"), 8.0);
    assert!(gateway.metric("tenant_requests_total tenant=search outcome=ok") > 0.0);
}

#[test]
fn the_how_to_for_batches_sends_each_line_once() {
    let Reader { gateway, .. } = &Reader::follow("how-to/batch.md");
    let answers = fs::read_to_string(gateway.sandbox.path("out.jsonl")).unwrap();
    assert_eq!(answers.matches(r#""status_code":200"#).count(), 2);
    gateway.wait_for_metric("requests_total", 2);
}

#[test]
fn the_how_to_for_budgets_spends_of_one() {
    let Reader { gateway, .. } = &Reader::follow("how-to/budgets.md");
    assert!(gateway.metric("tenant_budget_used_ratio tenant=support kind=cost") > 0.0);
}

#[test]
fn the_how_to_for_chargeback_gives_a_backend_its_cost() {
    let Reader { gateway, .. } = &Reader::follow("how-to/chargeback.md");
    assert_has(&gateway.admin_json("/api/backends").to_string(), r#""cost_per_hour":0.89"#);
}

#[test]
fn the_how_to_for_experiments_reaches_both_arms() {
    let Reader { gateway, .. } = &Reader::follow("how-to/experiments.md");
    for arm in ["vllm", "llamacpp"] {
        assert!(gateway.metric(&format!("experiment_requests_total arm={arm}")) > 0.0);
    }
}

#[test]
fn the_how_to_for_capacity_replays_a_trace() {
    let Reader { gateway, .. } = &Reader::follow("how-to/capacity.md");
    assert_has(&fs::read_to_string(gateway.sandbox.path("trace.jsonl")).unwrap(), "input_length");
}

#[test]
fn the_how_to_for_comparing_leaves_a_page() {
    let Reader { gateway, .. } = &Reader::follow("how-to/compare.md");
    let page = fs::read_to_string(gateway.sandbox.path("engines.html")).unwrap();
    assert_has(&page, "Throughput compared");
    assert!(gateway.sandbox.path("charts/frontier.svg").exists());
}

#[test]
fn the_how_to_for_operating_leaves_the_fleet_as_it_was() {
    let Reader { gateway, .. } = &Reader::follow("how-to/operate.md");
    assert_eq!(gateway.metric("backend_draining"), 0.0);
    assert!(gateway.metric("config_reloads_total result=ok") > 0.0);
}
