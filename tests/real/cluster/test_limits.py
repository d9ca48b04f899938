"""Caps, slots and rates hold across replicas."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.process import wait_for
from harness.replicas import SERVERS, begin, call, reload
from harness.web import send

TENANT = "tenants.t.keys = ['key']\n"
LIMITS = {"tenant": TENANT + "tenants.t.max_concurrency = ", "backend": "backends.b0.slots = "}


def queued(gateway):
    return sum(gateway.metric(f"tailwise_{it}queued_requests") for it in ["", "tenant_"])


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("redis", SERVERS, indirect=True)
def test_a_hundred_calls_at_once_fill_the_limit_and_never_pass_it(start_replicas, stubs, limit):
    stub = stubs[0]
    replicas = start_replicas(3, [stub], f"{LIMITS[limit]}5")
    stub.hold_s = 0.02
    stub.open.clear()
    with ThreadPoolExecutor(100) as pool:
        replies = pool.map(lambda nth: call(replicas[nth % 3]), range(100))
        wait_for("the limit to fill", lambda: stub.running >= 5, 60)
        stub.open.set()
        assert [reply.status for reply in replies] == [200] * 100
    assert stub.peak == 5
    for name in ["in_flight", "outside_requests"]:
        gauge = f"tailwise_backend_{name}"
        wait_for(gauge, lambda it=gauge: not any(one.metric(it) for one in replicas), 60)


@pytest.mark.parametrize("limit", LIMITS)
def test_a_replica_with_a_backlog_does_not_starve_another(start_replicas, stubs, limit):
    stub = stubs[0]
    # Under `slo`, one tenant's requests keep their order across replicas.
    busy, quiet = start_replicas(2, [stub], f"models.m.policy = 'prefix'\n{LIMITS[limit]}1")
    stub.hold_s = 0.05
    stub.open.clear()

    with ThreadPoolExecutor(31) as pool:
        replies = [pool.submit(call, busy, "backlog") for _ in range(30)]
        wait_for("a backlog", lambda: queued(busy) == 29, 60)
        replies.append(pool.submit(call, quiet, "quiet"))
        wait_for("the other to wait", lambda: queued(quiet) == 1, 60)
        stub.open.set()
        assert {reply.result().status for reply in replies} == {200}
    assert stub.seen.index("quiet") < 15
    assert stub.peak == 1


def test_a_tenants_backlog_on_one_replica_does_not_starve_another_tenant(start_replicas, stubs):
    stub = stubs[0]
    tenants = f"{TENANT}tenants.other.keys = ['other']\n"
    busy, quiet = start_replicas(2, [stub], f"{tenants}backends.b0.slots = 1")
    stub.open.clear()
    body = {"model": "m", "messages": [{"role": "user", "content": "quiet"}], "stream": True}

    with ThreadPoolExecutor(31) as pool:
        replies = [pool.submit(call, busy, "backlog") for _ in range(30)]
        wait_for("a backlog", lambda: queued(busy) == 29, 60)
        other = pool.submit(lambda: send(f"{quiet.url}/v1/chat/completions", body, "other").read())
        wait_for("the other to wait", lambda: queued(quiet) == 1, 60)
        stub.hold_s = 0.05
        stub.open.set()
        assert {reply.result().status for reply in replies} == {200}
    assert other.result().endswith(b"[DONE]\n\n")
    assert stub.seen.index("quiet") < 15


@pytest.mark.parametrize("limit", LIMITS)
def test_a_raised_limit_reaches_the_requests_that_wait(start_replicas, stubs, limit):
    stub = stubs[0]
    a, b = start_replicas(2, [stub], f"{LIMITS[limit]}1")
    stub.open.clear()
    running = begin(a)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(call, b) for _ in range(4)]
        wait_for("a queue", lambda: queued(b) == 4, 60)
        reload(b, f"{LIMITS[limit]}1", f"{LIMITS[limit]}3")
        wait_for("the new limit to fill", lambda: stub.running == 3, 60)
        stub.open.set()
        assert {running.status, *(reply.result().status for reply in replies)} == {200}


def test_a_lowered_rate_leaves_no_debt(start_replicas, stubs):
    rate = "tenants.t.tokens_per_minute = "
    (gateway,) = start_replicas(1, stubs[:1], f"{TENANT}{rate}100000")
    stubs[0].open.clear()
    running = begin(gateway, "word " * 80_000)
    reload(gateway, f"{rate}100000", f"{rate}1200")
    wait_for("room for a short request", lambda: begin(gateway, max_tokens=1).status == 200, 60)
    assert running.status == 200


def test_without_a_queue_a_full_cap_refuses_and_a_free_one_does_not(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:1], f"{LIMITS['tenant']}1\ntenants.t.max_queue = 0")
    stubs[0].open.clear()
    running = begin(a)
    refused = call(b)
    assert refused.status == 429
    assert "no more may wait" in refused.text
    assert int(refused.headers["retry-after"]) >= 1
    stubs[0].open.set()
    running.read()
    assert [call([b, a][nth % 2]).status for nth in range(20)] == [200] * 20


def test_requests_a_minute_are_counted_together(start_replicas, stubs):
    config = TENANT + "tenants.t.requests_per_minute = 3"
    replicas = start_replicas(2, stubs[:1], config)
    with ThreadPoolExecutor(12) as pool:
        statuses = [it.status for it in pool.map(lambda nth: call(replicas[nth % 2]), range(12))]
    assert sorted(statuses) == [200] * 3 + [429] * 9
    # It has heard nothing of the others' requests, so only Redis can know.
    (newcomer,) = start_replicas(1, stubs[:1], config)
    refused = call(newcomer)
    assert (refused.status, "requests_per_minute" in refused.text) == (429, True)


@pytest.mark.parametrize("redis", SERVERS, indirect=True)
def test_tokens_are_reserved_together_and_settled_from_usage(start_replicas, stubs):
    config = TENANT + "tenants.t.tokens_per_minute = 1000"
    (a,) = start_replicas(1, stubs[:1], config)
    stubs[0].open.clear()
    long = "word " * 700
    running = begin(a, long)
    (b,) = start_replicas(1, stubs[:1], config)
    assert "tokens_per_minute" in call(b, long).text
    stubs[0].open.set()
    running.read()
    # Without the refund, that would take about 45 s.
    wait_for("the refund", lambda: call(b, long).status == 200, 20)


@pytest.mark.parametrize(
    ("config", "trips"),
    [
        (TENANT, 0),
        (f"{LIMITS['tenant']}2\n{LIMITS['backend']}2\ntenants.t.tokens_per_minute = 99999", 1),
    ],
)
def test_all_limits_take_one_round_trip_and_no_limit_none(start_replicas, stubs, config, trips):
    gateway, _ = start_replicas(2, stubs[:1], config)
    assert [call(gateway).status for _ in range(10)] == [200] * 10
    assert gateway.metric("tailwise_cluster_claims_total") == 10 * trips
