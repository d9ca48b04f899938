"""A replica or Redis dies, stalls, or cannot be reached."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.gateway import Gateway, tailwise
from harness.process import wait_for
from harness.replicas import Redis, begin, call

CAP = "tenants.t.keys = ['key']\ntenants.t.max_concurrency = "


def test_a_killed_replicas_places_come_back(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:1], f"{CAP}1\ntenants.t.max_queue = 0\nbackends.b0.slots = 1")
    stubs[0].open.clear()
    running = begin(a)
    a.kill()
    stubs[0].open.set()
    assert (running.status, call(b).status) == (200, 429)
    wait_for("the lease to expire", lambda: call(b).status == 200, 15)
    assert b.metric("tailwise_cluster_replicas") == 1


def test_a_replica_that_is_stopped_leaves_at_once(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:1])
    assert a.stop() == 0
    wait_for("the count to fall", lambda: b.metric("tailwise_cluster_replicas") == 1, 7)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_without_redis_each_keeps_to_its_share_and_the_counts_heal(
    start_replicas, stubs, redis, cleanup, tmp_path, fault
):
    stub = stubs[0]
    replicas = a, b = start_replicas(2, [stub], f"{CAP}4\ntenants.t.max_queue = 0", timeout="1s")

    def statuses(gateway, count):
        streams = [begin(gateway) for _ in range(count)]
        running.extend(streams)
        return [stream.status for stream in streams]

    def wait_for_up(value):
        for one in replicas:
            wait_for("the gauge", lambda it=one: it.metric("tailwise_cluster_up") == value, 60)

    running = []
    stub.open.clear()
    redis.child.send_signal(fault)
    # These are sent before the gateway has noticed.
    assert statuses(a, 3) == [200, 200, 429]
    assert statuses(b, 1) == [200]
    wait_for_up(0)
    assert "no Redis" in a.log()
    if fault == signal.SIGSTOP:
        redis.child.send_signal(signal.SIGCONT)
    else:
        redis.kill()
        cleanup.enter_context(Redis(tmp_path, port=redis.port))
    wait_for_up(1)
    # Past its share, and not past what the other took meanwhile.
    assert statuses(a, 2) == [200, 429]
    stub.open.set()
    with ThreadPoolExecutor() as pool:
        bodies = list(pool.map(lambda it: it.read(), running))
    assert sum(body.endswith(b"[DONE]\n\n") for body in bodies) == stub.peak == 4


def test_what_was_spent_without_redis_still_counts(start_replicas, stubs, redis, cleanup, tmp_path):
    replicas = start_replicas(2, stubs[:1], f"{CAP}9\ntenants.t.requests_per_minute = 2")
    redis.kill()
    assert [call(one).status for one in replicas * 2] == [200, 200, 429, 429]
    cleanup.enter_context(Redis(tmp_path, port=redis.port))

    def is_told():
        fields = ["redis-cli", "-p", str(redis.port), "hvals", "tailwise:v1:rates"]
        stored = subprocess.run(fields, capture_output=True, text=True, check=True).stdout.strip()
        return stored and json.loads(stored)[0] > 1

    wait_for("both to report", is_told, 25)
    assert [call(one).status for one in replicas] == [429, 429]


def test_tls_and_a_password(stubs, cleanup, tmp_path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=redis"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        " -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    files = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    redis = cleanup.enter_context(Redis(tmp_path, *files, "--requirepass", "hunter2", tls=True))
    config = tmp_path / "tailwise.toml"
    trusted = "cluster.tls = { ca = 'cert.pem', cert = 'cert.pem', key = 'key.pem' }"

    def check(password, tls):
        url = f"rediss://:{password}@127.0.0.1:{redis.port}"
        backend = f"backends.a = {{ url = '{stubs[0].url}', slots = 1 }}"
        config.write_text(f"{backend}\ncluster.redis = '{url}'\n{tls}")
        result = tailwise("check", "--config", config, cwd=tmp_path)
        assert "hunter" not in result.stdout + result.stderr
        return result.returncode, result.stdout.lower()

    for password, tls, cause in [("hunter3", trusted, "password"), ("hunter2", "", "certificate")]:
        code, output = check(password, tls)
        assert (code, cause in output.partition("cluster.redis")[2]) == (1, True), output
    assert check("hunter2", trusted)[0] == 0
    gateway = cleanup.enter_context(Gateway(tmp_path, "--config", config))
    gateway.wait_until_ready(1)
    wait_for("Redis", lambda: gateway.metric("tailwise_cluster_up") == 1, 60)
    assert call(gateway).status == 200
    assert gateway.metric("tailwise_cluster_claims_total") == 1
