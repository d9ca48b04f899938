"""Replicas route as one gateway would."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.process import wait_for
from harness.replicas import SERVERS, Redis, begin, call, reload
from harness.web import metrics, send

PREFIX = "models.m.policy = 'prefix'"
EXPERIMENT = """
experiments.x.model = 'm'
experiments.x.control = 'old'
experiments.x.arms.old = { backends = ['b0'], share = 0.5 }
experiments.x.arms.new = { backends = ['b1'], share = 0.5 }
"""


def topic(nth):
    return f"topic {nth} " * 200


def routes(gateway, header="x-tailwise-backend", count=12):
    return [call(gateway, topic(nth)).headers[header] for nth in range(count)]


def wait_for_stop(gateway, value):
    wait_for("agreement", lambda: gateway.metric("tailwise_experiment_arm_stopped") == value, 60)


@pytest.mark.parametrize("redis", SERVERS, indirect=True)
def test_a_replica_knows_anothers_load_and_what_it_left_in_a_cache(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:2], PREFIX)

    def wait_for_outside(count):
        wait_for("news", lambda: b.metric("tailwise_backend_outside_requests") == count, 60)

    for stub in stubs:
        stub.open.clear()
    # Half of these cannot be at the home that a cold prefix would have.
    streams = [begin(a, topic(nth)) for nth in range(12)]
    wait_for_outside(12)
    assert b.metric("tailwise_backend_in_flight") == 0
    for stub in stubs:
        stub.open.set()
    for stream in streams:
        stream.read()
    wait_for_outside(0)
    assert routes(b) == [stream.headers["x-tailwise-backend"] for stream in streams]


def test_a_cold_prefix_has_the_same_home_without_any_talk(start_replicas, stubs, redis):
    a, b = start_replicas(2, stubs, PREFIX)
    redis.kill()
    call(b, "This would shift a rotation by one.")
    homes = routes(a, count=20)
    assert routes(b, count=20) == homes
    assert len(set(homes)) > 1


def test_a_response_goes_on_through_another_replica(start_replicas, stubs):
    a, b = start_replicas(2, stubs)
    first = send(f"{a.url}/v1/responses", {"model": "m", "input": "one"}, "key")
    body = {"model": "m", "input": "two", "previous_response_id": "resp_one"}
    wait_for("news", lambda: send(f"{b.url}/v1/responses", body, "key").status == 200, 60)
    assert stubs[int(first.headers["x-tailwise-backend"][1:])].seen == ["one", "two"]


@pytest.mark.parametrize("redis", SERVERS, indirect=True)
def test_arms_and_their_stops_agree(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:2], EXPERIMENT)
    arms = routes(a, "x-tailwise-arm")
    assert (routes(b, "x-tailwise-arm"), set(arms)) == (arms, {"old", "new"})
    assert send(f"{a.admin_url}/api/experiments/x/arms/new/stop", {}, "key").status == 204
    wait_for_stop(b, 1)
    (newcomer,) = start_replicas(1, stubs[:2], EXPERIMENT)
    assert set(routes(b) + routes(newcomer)) == {"b0"}
    assert send(f"{b.admin_url}/api/experiments/x/arms/new/resume", {}, "key").status == 204
    wait_for_stop(a, 0)
    wait_for_stop(newcomer, 0)
    assert routes(a, "x-tailwise-arm") == arms


def test_a_resumption_under_other_shares_outlasts_them(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:2], EXPERIMENT)
    for action, is_stopped, old, new in [("stop", 1, "0.5", "0.4"), ("resume", 0, "0.4", "0.5")]:
        assert send(f"{a.admin_url}/api/experiments/x/arms/new/{action}", {}, "key").status == 204
        wait_for_stop(b, is_stopped)
        for gateway in [a, b]:
            shares = "share = {0} }}\nexperiments.x.arms.new = {{ backends = ['b1'], share = {1}"
            reload(gateway, *(shares.format(it, round(1 - float(it), 1)) for it in [old, new]))
    # It asks Redis before it serves.
    (newcomer,) = start_replicas(1, stubs[:2], EXPERIMENT)
    assert set(routes(newcomer)) == {"b0", "b1"}


def test_one_replicas_guardrail_stops_the_arm_on_another(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:2], EXPERIMENT)
    stubs[1].fails = True
    topics = iter(range(10_000))

    def is_stopped_after_a_call():
        assert call(a, topic(next(topics))).status == 200
        return a.metric("tailwise_experiment_arm_stopped") == 1

    wait_for("the guardrail", is_stopped_after_a_call, 60)
    stubs[1].fails = False
    wait_for_stop(b, 1)
    assert set(routes(b)) == {"b0"}


def test_an_empty_redis_is_told_of_a_stop_and_of_a_resumption(
    start_replicas, stubs, redis, cleanup, tmp_path
):
    (a,) = start_replicas(1, stubs[:2], EXPERIMENT)
    for action, is_stopped in [("stop", 1), ("resume", 0)]:
        assert send(f"{a.admin_url}/api/experiments/x/arms/new/{action}", {}, "key").status == 204
        redis.kill()
        redis = cleanup.enter_context(Redis(tmp_path, port=redis.port))
        (newcomer,) = start_replicas(1, stubs[:2], EXPERIMENT)
        for gateway in [a, newcomer]:
            wait_for_stop(gateway, is_stopped)
            assert ("b1" in routes(gateway)) != is_stopped


def test_requests_that_wait_on_two_replicas_are_served_in_order_of_arrival(start_replicas, stubs):
    models = "models.m.backends = { b0 = 'm' }\nmodels.other.backends = { b1 = 'm' }"
    a, b = start_replicas(2, stubs[:2], f"backends.b0.slots = 1\n{models}")
    for stub in stubs:
        stub.open.clear()
    first = begin(a, "a0")
    with ThreadPoolExecutor() as clients:

        def enqueue(gateway, text, queued):
            reply = clients.submit(call, gateway, text)
            wait_for("its wait", lambda: gateway.metric("tailwise_queued_requests") == queued, 60)
            return reply

        replies = [enqueue(a, f"a{nth}", nth) for nth in [1, 2, 3]]
        # News arrives in order, so once b has heard of this stream, it knows of those that wait.
        marker = begin(a, model="other")
        wait_for("news", lambda: b.metric("tailwise_backend_outside_requests") == 2, 60)
        replies.append(enqueue(b, "b1", 1))
        for stub in stubs:
            stub.open.set()
    assert [reply.result().status for reply in replies] == [200] * 4
    assert first.read()
    assert marker.read()
    assert stubs[0].seen == ["a0", "a1", "a2", "a3", "b1"]


def test_another_replicas_batch_work_is_no_demand_to_scale_for(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:1])
    body = {"model": "m", "messages": [{"role": "user", "content": topic(0)}], "stream": True}
    batch, needed = {"x-tailwise-priority": "batch"}, 'tailwise_backends_needed{model="m"}'

    def is_measured():
        send(f"{a.url}/v1/chat/completions", body, "key", headers=batch).read()
        return needed in metrics(b.admin_url)

    wait_for("a speed", is_measured, 60)
    assert metrics(b.admin_url)[needed] == 0
