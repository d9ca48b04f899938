"""The dashboard and the alerts, against a real Prometheus that scrapes a real gateway."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from chart import Release
from test_autoscaling import keda_query

from harness.deploy import DEPLOY, chat
from harness.gateway import ANY_PORTS
from harness.process import free_port, run, start
from harness.web import fetch

ALERTS = DEPLOY / "prometheus/alerts.yml"
ALERT_TESTS = Path(__file__).with_name("alerts.yml")
RULES = [it for group in yaml.safe_load(ALERTS.read_text())["groups"] for it in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "grafana/tailwise.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLES = [it["query"] for it in DASHBOARD["templating"]["list"]]
EXPRESSIONS = " ".join([it["expr"] for it in RULES + TARGETS] + VARIABLES)
# Each metric with its matchers, but not the names of recording rules.
SELECTORS = set(re.findall(r"(?<![\w:])tailwise_\w+(?:\{.*?\})?", EXPRESSIONS))
CLUSTER = {it for it in SELECTORS if it.startswith("tailwise_cluster_")}


class BrokenEngine(BaseHTTPRequestHandler):
    """Lists a model, and fails every request for it."""

    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "broken"}]}')

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_error(500)


@pytest.fixture(scope="module")
def broken_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), BrokenEngine) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def admin(tmp_path_factory, engine_url, twin_url, broken_url):
    """A gateway that has served and failed a tenant's requests."""
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "tailwise.toml").write_text(f"""
        admin.token = "a-token"
        backends.good.url = "{engine_url}"
        backends.twin.url = "{twin_url}"
        models.emulated.policy = "round-robin"
        backends.broken.url = "{broken_url}"
        tenants.search.keys = ["a-key"]
        tenants.search.budget = {{ tokens = 1_000_000, period = "day" }}
    """)
    with start("tailwise", "serve", "--config=tailwise.toml", *ANY_PORTS, cwd=folder) as gateway:
        api, admin = gateway.api_and_admin()

        def metrics():
            return fetch(f"{admin}/metrics", key="a-token")[1]

        gateway.wait_until(lambda: chat(api, "broken", "a-key")[0] == 502)
        gateway.wait_until(lambda: chat(api, key="a-key")[0] == 200)
        assert [chat(api, key="a-key")[0] for _ in range(3)] == [200] * 3
        # Backends are compared with their peers once two have served the model.
        gateway.wait_until(lambda: chat(api, key="a-key") and "unlike_peers{" in metrics())
        yield admin


@pytest.fixture(scope="module")
def query(tmp_path_factory, admin):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    (folder / "admin-token").write_text("a-token")
    (folder / "rules").symlink_to(ALERTS.parent)
    config = (DEPLOY / "compose/prometheus.yml").read_text().replace("/run/secrets/", "")
    config = config.replace("gateway:8098", admin.removeprefix("http://")).replace("15s", "1s")
    (folder / "prometheus.yml").write_text(config)

    def query(expression):
        expression = re.sub(r"\$(job|model)\b", ".*", expression.replace("$__rate_interval", "1m"))
        status, body = fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        if status == 503:
            raise ConnectionError("Prometheus is starting")
        assert status == 200, body
        return [it["metric"] for it in json.loads(body)["data"]["result"]]

    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    with start("prometheus", *flags, f"--web.listen-address={address}", cwd=folder) as prometheus:
        prometheus.wait_until(lambda: query("count_over_time(tailwise_config_valid[1m]) >= 4"))
        yield query


def test_promtool_accepts_the_rules():
    assert f"{len(RULES)} rules found" in run("promtool", "check", "rules", ALERTS)


def test_each_alert_fires_when_it_should_and_only_then():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_TESTS)
    tests = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    wanted = {(it["alert"], fires) for it in RULES if "alert" in it for fires in (True, False)}
    assert {(it["alertname"], "exp_alerts" in it) for it in cases} == wanted


def test_every_metric_and_label_value_that_is_named_exists(query):
    assert len(SELECTORS) > 20
    assert [it for it in SELECTORS - CLUSTER if not query(it)] == []


def test_every_panel_has_data_with_the_labels_of_its_legend(query):
    for target in TARGETS:
        labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert any(labels <= series.keys() for series in query(target["expr"])), target


def test_every_recording_rule_has_data(query):
    assert [it for it in RULES if "record" in it and not query(it["record"])] == []


def test_the_charts_gateway_joins_its_redis_and_has_the_cluster_metrics(tmp_path, engine_url):
    config = f'--set-literal=config=auth = "none"\nbackends.a.url = "{engine_url}"'
    release, port = Release("bundled-redis", config), free_port()
    (redis,) = release.only("Deployment")["spec"]["template"]["spec"]["containers"]
    password = release.env(redis)["REDIS_PASSWORD"]
    command = [part.replace("$(REDIS_PASSWORD)", password) for part in redis["command"]]
    url = release.env(release.gateway)["REDIS_URL"]
    env = {"REDIS_URL": url.replace("a-tailwise-redis:6379", f"127.0.0.1:{port}")}
    assert env["REDIS_URL"] != url
    serve = ("tailwise", "serve", "--config", release.mount_config(tmp_path), "--data-dir=data")
    with start(*command, "--bind", "127.0.0.1", "--port", port, cwd=tmp_path) as store:
        store.logged("Ready to accept")
        with start(*serve, *ANY_PORTS, cwd=tmp_path, env=env) as gateway:
            metrics = f"{gateway.api_and_admin()[1]}/metrics"
            gateway.wait_until(
                lambda: "\ntailwise_cluster_up 1" in fetch(metrics, key="a-token")[1]
            )
            page = fetch(metrics, key="a-token")[1]
    assert [it for it in CLUSTER if not re.search(rf"(?m)^{it}\b", page)] == []


def test_the_autoscalers_query_has_data(query):
    assert query(keda_query().replace("qwen3-8b", "emulated")) == [{"model": "emulated"}]
