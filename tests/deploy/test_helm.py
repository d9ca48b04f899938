import re
import tomllib

import kubernetes_validate
import pytest
import yaml
from chart import CHART, VALUES, Release

from harness.deploy import DEPLOY, FLUSH_S, check_config
from harness.process import CommandError, run

each_value_set = pytest.mark.parametrize("values", sorted(it.stem for it in VALUES.iterdir()))


def with_config(text):
    return f'--set-literal=config=auth = "none"\nbackends.a.url = "http://a"\n{text}'


@each_value_set
def test_it_lints_and_fits_the_kubernetes_schemas(values):
    assert "0 chart(s) failed" in run(
        "helm", "lint", "--strict", CHART, "--values", VALUES / f"{values}.yaml"
    )
    for it in Release(values).objects:
        if not it["apiVersion"].startswith("monitoring."):
            kubernetes_validate.validate(it, "1.31", strict=True)


@each_value_set
def test_its_config_loads(values, tmp_path):
    release = Release(values)
    assert "valid" in check_config(release.mount_config(tmp_path), release.env(release.gateway))


def test_each_selector_finds_one_workload():
    objects = Release("bundled-redis", "--set=monitoring.podMonitor=true").objects
    specs = [it["spec"] for it in objects if "spec" in it]
    pods = [it["template"]["metadata"]["labels"] for it in specs if "template" in it]
    for spec in specs:
        wanted = spec["selector"].get("matchLabels", spec["selector"])
        assert sum(wanted.items() <= labels.items() for labels in pods) == 1, spec


def test_the_pods_ports_and_volume_are_the_configs(tmp_path):
    release = Release("minimal")
    settings = tomllib.loads(release.mount_config(tmp_path).read_text())
    ports = {it["name"]: f"0.0.0.0:{it['containerPort']}" for it in release.gateway["ports"]}
    assert ports == {"api": settings["listen"], "admin": settings["admin"]["listen"]}
    assert {"name": "journal", "mountPath": settings["data_dir"]} in release.gateway["volumeMounts"]


@pytest.mark.parametrize(
    ("drain", "drain_s"), [(None, 300), ("1h30m", 5400), ("1.5m", 90), ("2s500ms", 3)]
)
def test_the_grace_period_follows_the_drain(drain, drain_s):
    release = Release("minimal", with_config(f'limits.drain_timeout = "{drain}"' if drain else ""))
    pause_s = int(release.gateway["lifecycle"]["preStop"]["exec"]["command"][1])
    assert release.pod["terminationGracePeriodSeconds"] == pause_s + drain_s + FLUSH_S


def test_probes_and_scrapes_follow_tls():
    config = with_config('tls = { cert = "c", key = "k" }\nadmin.tls = { cert = "c", key = "k" }')
    flags = "--set=monitoring.podMonitor=true,monitoring.tlsConfig.serverName=gateway"
    release = Release("minimal", config, flags)
    probes = [value for key, value in release.gateway.items() if key.endswith("Probe")]
    assert {probe["httpGet"]["scheme"] for probe in probes} == {"HTTPS"}
    (scrape,) = release.only("PodMonitor")["spec"]["podMetricsEndpoints"]
    assert (scrape["scheme"], scrape["tlsConfig"]) == ("https", {"serverName": "gateway"})


def test_the_cluster_namespace_is_the_releases_unless_set(tmp_path):
    for values, namespace in [("bundled-redis", "llm-a-tailwise"), ("external-redis", "shared")]:
        config = Release(values, "--namespace=llm").mount_config(tmp_path)
        assert tomllib.loads(config.read_text())["cluster"]["namespace"] == namespace


def test_the_bundled_redis_can_run_where_the_gateway_can():
    release = Release("tenants", "--set=redis.source=bundled,secrets.redis-password=a")
    redis = release.only("Deployment")["spec"]["template"]["spec"]
    for key in ("imagePullSecrets", "nodeSelector", "tolerations"):
        assert redis[key] == release.pod[key]


def test_the_alerts_pass_through_unchanged():
    alerts = DEPLOY / "prometheus/alerts.yml"
    release = Release("tenants", f"--set-file=monitoring.rules={alerts}")
    assert release.only("PrometheusRule")["spec"] == yaml.safe_load(alerts.read_text())


def test_it_matches_the_binary_and_the_image():
    release = Release("minimal")
    assert release.gateway["image"] == ":".join(run("tailwise", "--version").split())
    user = "USER {runAsUser}:{runAsGroup}\n".format(**release.pod["securityContext"])
    assert user in (DEPLOY / "Dockerfile").read_text()


def test_a_map_may_be_null():
    release = Release("external-redis", "--set=podAnnotations=null,secrets=null")
    annotations = release.only("StatefulSet")["spec"]["template"]["metadata"]["annotations"]
    assert list(annotations) == ["tailwise/cluster-namespace"]


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--set=image.repository=", "image.repository is required"),
        ("--set=config=", "config is required"),
        ("--set=config=[", "config is not TOML"),
        ("--set=config=discover_models=true", "config needs tenants"),
        (with_config('listen = "0.0.0.0:80"'), "the chart sets listen"),
        (with_config('admin.token = "x"'), "the chart sets admin.token"),
        (with_config('backends.a.api_key = "x"'), "backends.a.api_key would be in a ConfigMap"),
        (with_config('tenants.t.keys = ["env:A", "x"]'), "tenants.t.keys would be in a ConfigMap"),
        (with_config('tracing.headers.key = "x"'), "tracing.headers.key would be in a ConfigMap"),
        (with_config("limits.drain_timeout = 30"), "write a duration"),
        (with_config('cluster.namespace = "x"'), "set redis.source"),
        ("--set=replicas=2", "set redis.source"),
        ("--name-template=7b", "start the release's name with a letter"),
        ("--name-template=qwen2.5", "use no dots"),
        ("--set=podAnnotations.scrape=true", "/podAnnotations/scrape"),
        ("--set=nodeSelector.cpu=true", "/nodeSelector/cpu"),
        ("--set=journal.size=2GB", "/journal/size"),
        ("--set=secrets.a/b=x", "a/b"),
        ("--set=replicaCount=2", "replicaCount"),
        ("--set=secrets.admin-token=", "set secrets.admin-token"),
        ("--set=existingSecret=mine", "not both"),
        ("--set=redis.source=external", "set secrets.redis-url"),
        ("--set=redis.source=bundled,secrets.redis-password=a/b", "goes in a URL"),
        ("--set=monitoring.tlsConfig.serverName=x", "needs monitoring.podMonitor"),
    ],
)
def test_it_refuses_values_that_would_not_work(flag, complaint):
    with pytest.raises(CommandError, match=re.escape(complaint)):
        Release("minimal", flag)
