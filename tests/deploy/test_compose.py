import json
import tomllib
from pathlib import Path

import pytest
import yaml

from harness.deploy import DEPLOY, FLUSH_S, check_config, seconds
from harness.gateway import ANY_PORTS
from harness.process import CommandError, run, start

FOLDER = DEPLOY / "compose"
CONFIG = FOLDER / "gateway/tailwise.toml"
SECRETS = {"TAILWISE_ADMIN_TOKEN": "a-token", "GRAFANA_PASSWORD": "a-password"}


def load(env):
    command = ("docker-compose", "--env-file=/dev/null", "config", "--format=json")
    return json.loads(run(*command, cwd=FOLDER, env=env))["services"]


@pytest.fixture(scope="module")
def services():
    return load(SECRETS)


def mounts(service):
    volumes = service.get("volumes", [])
    return {it["target"]: Path(it["source"]) for it in volumes if it["type"] == "bind"}


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    with pytest.raises(CommandError, match=secret):
        load(SECRETS | {secret: ""})


def test_every_file_that_it_names_exists(services):
    build = services["gateway"]["build"]
    paths = [path for service in services.values() for path in mounts(service).values()]
    paths.append(Path(build["context"], build["dockerfile"]))
    assert [path for path in paths if not path.exists()] == []


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


def test_prometheus_has_no_password_and_so_no_port(services):
    assert "ports" not in services["prometheus"]


def test_the_config_loads_and_its_drain_fits(services):
    gateway = services["gateway"]
    assert "valid" in check_config(CONFIG, gateway["environment"])
    drain = tomllib.loads(CONFIG.read_text())["limits"]["drain_timeout"]
    assert seconds(gateway["stop_grace_period"]) >= seconds(drain) + FLUSH_S


def test_the_engines_are_those_in_the_config(services, tmp_path):
    verb, listen, *profiles = services["engines"]["command"]
    first = int(listen.rpartition(":")[2])
    urls = [it["url"] for it in tomllib.loads(CONFIG.read_text())["backends"].values()]
    assert urls == [f"http://engines:{first + index}" for index in range(len(profiles))]
    with start("tailwise", verb, ANY_PORTS[0], *profiles, cwd=tmp_path) as engines:
        engines.logged(rf"(?m)(^http://\S+\n){{{len(urls)}}}")


def test_prometheus_accepts_its_files_as_mounted(services, tmp_path):
    for target, source in mounts(services["prometheus"]).items():
        (tmp_path / Path(target).relative_to("/etc/prometheus")).symlink_to(source)
    (secret,) = services["prometheus"]["secrets"]
    (tmp_path / secret["source"]).write_text("a-token")
    text = (tmp_path / "prometheus.yml").read_text().replace("/run/secrets/", "")
    (tmp_path / "local.yml").write_text(text)
    assert "1 rule files found" in run("promtool", "check", "config", tmp_path / "local.yml")


def test_grafana_is_pointed_at_the_dashboard(services):
    (provider,) = yaml.safe_load((FOLDER / "grafana/dashboards.yml").read_text())["providers"]
    assert (mounts(services["grafana"])[provider["options"]["path"]] / "tailwise.json").is_file()
