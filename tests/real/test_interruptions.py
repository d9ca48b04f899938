import os
import re
import signal
from pathlib import Path

import openai
import pytest

from harness.engine import MODEL
from harness.process import family, wait_for
from harness.requests import OPENING, STORY, begin_long_stream, chat, generate, text_of, user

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
    # Ollama may have other children, such as one that its start script left behind.
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in family(engine.pid)}
    [runner] = [pid for pid, command in commands.items() if b"--model" in command]
    os.kill(runner, signal.SIGKILL)
    assert_stream_raises(gateway, stream)


def test_requests_go_on_when_an_engine_dies(pool, start_engine, start_gateway):
    doomed = start_engine("llamacpp")
    gateway = start_gateway(doomed, pool["ollama"], policy="round-robin")
    assert {chat(gateway.client).backend for _ in range(2)} == {"llamacpp", "ollama"}
    doomed.kill()
    assert [chat(gateway.client, stream=True).backend for _ in range(3)] == ["ollama"] * 3


def kill_in_mid_stream(doomed, api, request):
    """The gateway takes turns between two backends. Returns the reply's chunks."""
    for _ in range(2):
        raw = api.with_raw_response.create(model=MODEL, temperature=0, **request)
        stream = raw.parse()
        if doomed.url.endswith(raw.headers["x-tailwise-backend"]):
            break
        stream.close()
    chunks = [next(stream) for _ in range(5)]
    doomed.kill()
    return [*chunks, *stream]


@pytest.mark.parametrize("prompt", [{"messages": user(STORY)}, {"prompt": OPENING}], ids=min)
def test_a_second_llamacpp_finishes_the_same_reply(prompt, pool, start_engine, start_gateway):
    def api_of(client):
        return client.chat.completions if "messages" in prompt else client.completions

    doomed, survivor = start_engine("llamacpp"), pool["llamacpp"]
    backends = [f"--backend={engine.url}" for engine in (doomed, survivor)]
    gateway = start_gateway(doomed, survivor, flags=[*backends, "--policy=round-robin"])
    request = prompt | {"max_tokens": 32, "stream": True, "stream_options": {"include_usage": True}}
    unbroken = generate(api_of(survivor.client), **request)

    chunks = kill_in_mid_stream(doomed, api_of(gateway.client), request)
    assert gateway.metric("tailwise_broken_streams_total", 'result="resumed"') == 1
    assert "".join(text_of(it) for chunk in chunks for it in chunk.choices) == unbroken.text
    assert len({chunk.id for chunk in chunks}) == 1
    usage = chunks[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (unbroken.usage.prompt_tokens, 32)


def test_a_resumed_reply_keeps_its_limit_when_a_character_takes_several_tokens(
    pool, start_engine, start_gateway
):
    doomed, survivor = start_engine("llamacpp"), pool["llamacpp"]
    backends = [f"--backend={engine.url}" for engine in (doomed, survivor)]
    gateway = start_gateway(doomed, survivor, flags=[*backends, "--policy=round-robin"])
    request = {"prompt": "龍鳳麒麟" * 5, "max_tokens": 48, "stream": True}
    request["stream_options"] = {"include_usage": True}
    unbroken = generate(survivor.client.completions, **request)

    chunks = kill_in_mid_stream(doomed, gateway.client.completions, request)
    assert gateway.metric("tailwise_broken_streams_total", 'result="resumed"') == 1
    assert "".join(text_of(it) for chunk in chunks for it in chunk.choices) == unbroken.text
    usage = chunks[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (unbroken.usage.prompt_tokens, 48)
