"""Tenants, keys and budgets hold across replicas, whatever is killed and when."""

import contextlib
import http.client
import json
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from harness.gateway import Gateway
from harness.process import wait_for
from harness.replicas import SERVERS, Redis, call
from harness.web import fetch, page

CLOSED = "auth = 'keys'"
# What the stub reports for each reply.
TOKENS = 20
BROKEN = (OSError, http.client.HTTPException)


@pytest.fixture(autouse=True)
def day_has_time_left():
    wait_for("midnight to pass", lambda: time.time() % 86_400 < 86_400 - 60, 90)


@pytest.fixture
def restart(cleanup):
    def restart(gateway):
        gateway.kill()
        config = gateway.folder / "tailwise.toml"
        again = cleanup.enter_context(Gateway(gateway.folder, "--config", config))
        again.wait_until_listening()
        return again

    return restart


def admin(gateway, method, path, body=None):
    """The JSON of a change that was acknowledged, and whether the other replicas will hear."""
    token = (gateway.data / "admin.token").read_text().strip()
    address = urlsplit(gateway.admin_url).netloc
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        text = None if body is None else json.dumps(body)
        connection.request(method, f"/api/tenants/{path}", text, {"x-api-key": token})
        reply = connection.getresponse()
        text = reply.read()
    assert reply.status < 300, text
    return json.loads(text or "null"), "x-tailwise-replicated" not in reply.headers


def make_key(gateway, tenant):
    return admin(gateway, "POST", f"{tenant}/keys")[0]


def statuses(gateway, *keys):
    return [fetch(f"{gateway.url}/v1/models", key=key["key"])[0] for key in keys]


def used(gateway):
    return json.loads(page(f"{gateway.url}/v1/usage", key="key"))["usage"]["today"]["tokens"]


def budget(tokens):
    return f"tenants.t = {{ keys = ['key'], budget = {{ tokens = {tokens}, period = 'day' }} }}"


@pytest.mark.parametrize(("redis", "server"), [(it, it) for it in SERVERS], indirect=["redis"])
def test_nothing_revives_a_key(start_replicas, stubs, redis, server, restart, cleanup, tmp_path):
    a, b = start_replicas(2, stubs[:1], CLOSED)
    admin(a, "PUT", "t", {})
    admin(a, "PUT", "gone", {})
    kept, revoked, orphan = make_key(b, "t"), make_key(b, "t"), make_key(b, "gone")
    wait_for("the keys", lambda: statuses(a, kept, revoked, orphan) == [200] * 3, 60)
    subprocess.run(["redis-cli", "-p", str(redis.port), "save"], check=True, capture_output=True)

    # b is away, and then Redis goes back to before the changes.
    b.kill()
    assert admin(a, "DELETE", f"t/keys/{revoked['id']}")[1]
    redis.kill()
    assert not admin(a, "DELETE", "gone")[1]
    admin(a, "PUT", "gone", {"weight": 2})
    b = restart(b)
    admin(b, "PUT", "gone", {"weight": 3})
    late = make_key(b, "gone")
    redis = cleanup.enter_context(Redis(tmp_path, port=redis.port, kind=server))
    keys, expected = (kept, revoked, orphan, late), [200, 401, 401, 401]
    wait_for("agreement", lambda: statuses(a, *keys) == statuses(b, *keys) == expected, 60)
    wait_for("the settings", lambda: admin(b, "GET", "gone")[0]["weight"] == 2, 60)

    # An emptied Redis is filled again, and a replica catches up before it serves.
    b.kill()
    subprocess.run(
        ["redis-cli", "-p", str(redis.port), "flushall"], check=True, capture_output=True
    )
    admin(a, "DELETE", f"t/keys/{kept['id']}")
    a.kill()
    assert statuses(restart(b), *keys) == [401] * 4


def test_a_budget_holds_across_replicas_and_sdks_do_not_retry(start_replicas, stubs):
    replicas = a, _ = start_replicas(2, stubs[:1], budget(10 * TOKENS))
    served = [call(replicas[nth % 2]).status for nth in range(14)].count(200)
    # The last stream's charge may still be on its way when the next request starts.
    assert served in (10, 11)
    wait_for("one total", lambda: [used(it) for it in replicas] == [served * TOKENS] * 2, 60)

    before = a.metric("tailwise_tenant_limited_total")
    ask = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with pytest.raises(openai.RateLimitError) as refusal:
        openai.OpenAI(base_url=f"{a.url}/v1", api_key="key").chat.completions.create(**ask)
    assert refusal.value.type == refusal.value.code == "insufficient_quota"
    with pytest.raises(anthropic.RateLimitError):
        anthropic.Anthropic(base_url=a.url, api_key="key").messages.create(**ask)
    wait_for("two calls", lambda: a.metric("tailwise_tenant_limited_total") == before + 2, 60)


def test_without_redis_each_spends_its_share_of_a_budget(start_replicas, stubs, redis):
    replicas = start_replicas(2, stubs[:1], budget(6 * TOKENS))
    redis.kill()
    for replica in replicas:
        assert [call(replica).status for _ in range(4)] == [200, 200, 200, 503]


def test_kills_at_random_moments_lose_nothing_that_was_acknowledged(
    start_replicas, stubs, redis, restart, cleanup, tmp_path
):
    replicas = start_replicas(2, stubs[:1], f"{CLOSED}\n{budget(10**9)}")
    admin(replicas[0], "PUT", "made", {})
    wait_for("the tenant", lambda: "made" in page(f"{replicas[1].admin_url}/api/tenants"))
    moments, stop = random.Random(21), threading.Event()
    valid, revoked, seen = [], [], []

    def work(at):
        while not stop.wait(0.01):
            with contextlib.suppress(*BROKEN, AssertionError):
                seen.append(call(replicas[at]).status)
                valid.append(make_key(replicas[at], "made"))
                doomed = make_key(replicas[at], "made")
                admin(replicas[at], "DELETE", f"made/keys/{doomed['id']}")
                revoked.append(doomed)

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, at) for at in range(2)]
        try:
            for victim in moments.sample([0, 1, "redis"] * 2, 6):
                count = len(revoked) + 2
                wait_for("progress", lambda count=count: len(revoked) >= count, 60)
                time.sleep(moments.uniform(0, 0.1))
                if victim == "redis":
                    redis.kill()
                    redis = cleanup.enter_context(Redis(tmp_path, port=redis.port))
                else:
                    replicas[victim] = restart(replicas[victim])
        finally:
            stop.set()
        assert [worker.result() for worker in workers] == [None, None]

    expected = [200] * len(valid) + [401] * len(revoked)
    for replica in replicas:
        wait_for("the keys", lambda it=replica: statuses(it, *valid, *revoked) == expected, 60)
        wait_for("the spend", lambda it=replica: used(it) >= seen.count(200) * TOKENS, 60)
        assert used(replica) <= len(stubs[0].seen) * TOKENS
