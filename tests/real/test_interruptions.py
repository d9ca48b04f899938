import os
import re
import signal

import openai
import pytest

from harness.process import family, wait_for
from harness.requests import begin_long_stream, chat

LIMIT = 1000


def abandon_stream(gateway):
    begin_long_stream(gateway.client, LIMIT).close()
    [record] = gateway.records(1)
    assert record["outcome"] == "cancelled"
    assert gateway.metric("tailwise_backend_in_flight") == 0


def test_a_disconnect_stops_llamacpp(start_engine, start_gateway):
    engine = start_engine("llamacpp", "--ignore-eos", SLOTS=1)
    abandon_stream(start_gateway(engine))

    wait_for("an idle slot", lambda: not engine.get("/slots")[0]["is_processing"])
    assert 0 < engine.get("/slots")[0]["next_token"][0]["n_decoded"] < LIMIT / 2


def test_a_disconnect_stops_ollama(start_engine, start_gateway):
    engine = start_engine("ollama", OLLAMA_DEBUG=1)
    gateway = start_gateway(engine)
    abandon_stream(gateway)

    # It has no counters, but as its one slot takes the next request it logs what the slot holds.
    unabandoned = chat(gateway.client, max_tokens=250)
    assert unabandoned.finish_reason == "length"
    _, held = map(int, re.findall(r"loading cache slot.* cache=(\d+)", engine.log()))
    assert 0 < held - unabandoned.usage.prompt_tokens < 200


def assert_stream_raises(gateway, stream):
    with pytest.raises(openai.APIError) as failure:
        list(stream)
    assert failure.value.code == "backend_error"
    assert gateway.records(1)[0]["outcome"] == "error"


def test_an_engine_killed_in_mid_stream_makes_the_sdk_raise(kind, start_engine, start_gateway):
    engine = start_engine(kind)
    gateway = start_gateway(engine)
    stream = begin_long_stream(gateway.client, LIMIT)
    engine.kill()
    assert_stream_raises(gateway, stream)


def test_ollamas_clean_end_after_its_runner_dies_makes_the_sdk_raise(start_engine, start_gateway):
    engine = start_engine("ollama")
    gateway = start_gateway(engine)
    stream = begin_long_stream(gateway.client, LIMIT)
    [_, runner] = family(engine.pid)
    os.kill(runner, signal.SIGKILL)
    assert_stream_raises(gateway, stream)


def test_requests_go_on_when_an_engine_dies(pool, start_engine, start_gateway):
    doomed = start_engine("llamacpp")
    gateway = start_gateway(doomed, pool["ollama"], policy="round-robin")
    assert {chat(gateway.client).backend for _ in range(2)} == {"llamacpp", "ollama"}
    doomed.kill()
    assert [chat(gateway.client, stream=True).backend for _ in range(3)] == ["ollama"] * 3
