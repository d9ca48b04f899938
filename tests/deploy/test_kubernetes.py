"""The chart and the autoscaling example, on a real control plane under restricted Pod Security."""

from itertools import count
from pathlib import Path

import pytest
from chart import CHART, VALUES
from cluster import control_plane
from kubelet import Kubelet

from harness.deploy import DEPLOY, chat
from harness.process import HOST, SHORT_PATIENCE_S, CommandError, free_port, start, wait_for
from harness.web import fetch

# `helm package` of the last release's chart.
(RELEASED,) = Path(__file__).with_name("released").iterdir()
KINDS = "all,configmaps,secrets,poddisruptionbudgets,persistentvolumeclaims"
NAMESPACES = (f"test-{number}" for number in count())


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as plane:
        yield plane


@pytest.fixture
def cluster(plane):
    return plane.restricted(next(NAMESPACES))


def deploy(cluster, values, *flags, chart=CHART):
    # The cluster lacks the Prometheus Operator's resource definitions.
    flags = (f"--values={VALUES / values}.yaml", "--set=monitoring.podMonitor=false", *flags)
    return cluster.helm("upgrade", "--install", "a", chart, *flags)


def until(probe):
    return wait_for("the controllers", probe, SHORT_PATIENCE_S)


def metrics(pod, token="a-token"):
    return fetch(f"{pod.url('admin')}/metrics", key=token)[1]


@pytest.mark.parametrize(
    ("values", "pods", "claims"),
    [("tenants", 1, 1), ("bundled-redis", 4, 3), ("external-redis", 2, 0)],
)
def test_it_upgrades_the_last_release_and_leaves_only_the_journals(cluster, values, pods, claims):
    deploy(cluster, values, chart=RELEASED)
    until(lambda: len(cluster.names("pods")) == pods)
    deploy(cluster, values)
    # A new pod for the bundled Redis would forget what the replicas share.
    assert {it["metadata"]["generation"] for it in cluster.get("deployments").objects} <= {1}

    cluster.helm("uninstall", "a")
    journals = [f"persistentvolumeclaim/journal-a-tailwise-{it}" for it in range(claims)]
    until(lambda: cluster.names(KINDS) == journals)


def test_pod_security_is_enforced(cluster):
    until(lambda: cluster.names("serviceaccounts"))
    with pytest.raises(CommandError, match="violates PodSecurity"):
        cluster.kubectl("run", "root", "--image=tailwise")


def test_pods_serve_through_new_configs_secrets_and_replicas(cluster, image, engine_url, tmp_path):
    config = f'--set-literal=config=auth = "none"\nbackends.a.url = "{engine_url}"\n'
    port = free_port()
    redis = ("redis-server", "--save", "", "--bind", HOST, "--port", port, "--requirepass", "new")
    with Kubelet(cluster, image, tmp_path) as kubelet, start(*redis, cwd=tmp_path) as store:
        deploy(cluster, "minimal", config)
        (first,) = kubelet.roll_out()
        assert chat(first.url("api"))[0] == 200
        assert fetch(f"{first.url('admin')}/metrics")[0] == 401

        config += 'models.renamed.backends.a = "emulated"\n'
        deploy(cluster, "minimal", config, "--set=secrets.admin-token=another")
        assert kubelet.roll_out() == [first]
        first.process.wait_until(lambda: "tailwise_config_valid 1" in metrics(first, "another"))
        first.process.wait_until(lambda: chat(first.url("api"), "renamed")[0] == 200)

        store.logged("Ready to accept")
        shared = "--set=replicas=2,redis.source=external,secrets.redis-url=redis://:{}@{}:{}"
        deploy(cluster, "minimal", config, shared.format("old", HOST, port))
        pair = kubelet.roll_out()
        assert len(pair) == 2
        assert first not in pair
        assert pair[0].folders["journal"] == first.folders["journal"]
        assert "\ntailwise_cluster_up 0" in metrics(pair[0])

        shared = shared.format("new", HOST, port)
        deploy(cluster, "minimal", config, shared)
        assert kubelet.roll_out() == pair
        for pod in pair:
            pod.process.wait_until(lambda pod=pod: "\ntailwise_cluster_up 1" in metrics(pod))
            assert chat(pod.url("api"), "renamed")[0] == 200
        # A node's drain may take one of the two.
        until(lambda: cluster.get("pdb").objects[0]["status"]["disruptionsAllowed"] == 1)

        deploy(cluster, "minimal", config + 'cluster.namespace = "other"', shared)
        assert set(kubelet.roll_out()).isdisjoint(pair)


def test_a_new_claim_is_refused_before_anything_changes(cluster):
    deploy(cluster, "minimal", "--set=journal.size=1.5Gi")
    for change in ("size=5Gi", "storageClass=ssd", "persistent=false"):
        flag = f"--set=journal.size=1.5Gi,journal.{change},secrets.admin-token=another"
        with pytest.raises(CommandError, match="journal cannot change in place"):
            deploy(cluster, "minimal", flag)
    assert cluster.get("secrets").data("Secret", "a-tailwise") == {"admin-token": "a-token"}
    deploy(cluster, "minimal", "--set=journal.size=1.5Gi")

    # The manual's way to a larger claim keeps the pod.
    pod = until(lambda: cluster.get("pods").objects)[0]["metadata"]["uid"]
    cluster.kubectl("delete", "statefulset", "a-tailwise", "--cascade=orphan")
    deploy(cluster, "minimal", "--set=journal.size=5Gi")
    until(lambda: cluster.get("statefulsets").objects[0]["status"].get("updatedReplicas"))
    assert cluster.get("pods").only("Pod")["metadata"]["uid"] == pod


def test_a_new_redis_password_comes_with_a_command_that_applies_it(cluster):
    deploy(cluster, "bundled-redis")
    assert "rollout restart" not in deploy(cluster, "bundled-redis")
    notes = deploy(cluster, "bundled-redis", "--set=secrets.redis-password=another")
    (command,) = (line for line in notes.splitlines() if "rollout restart" in line)
    assert cluster.run(*command.split()).count("restarted") == 2


def test_the_engines_and_their_autoscaler_are_accepted(plane):
    files = (f"--filename={DEPLOY}/autoscaling/{name}.yaml" for name in ("engines", "hpa"))
    plane.kubectl("apply", "--validate=strict", *files)
    until(lambda: plane.names("pods"))
