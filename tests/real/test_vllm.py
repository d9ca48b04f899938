"""Collected only with --vllm."""

import json
import os
import subprocess
from urllib.parse import quote

import openai
import pytest

from harness.corpus import tool
from harness.engine import CONTEXT, INSTALLED, MODEL, SMOLLM2
from harness.gateway import Gateway, write_config
from harness.process import PATIENCE_S, wait_for
from harness.requests import begin_long_stream, chat, filler, user
from harness.web import metric, page


def test_the_reports_totals_are_vllms_counters(pool, start_gateway):
    def counters():
        names = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
        return [pool["vllm"].metric(name) for name in names]

    gateway = start_gateway(pool["vllm"])
    prompt, output = counters()
    for stream in (False, True):
        chat(gateway.client, stream=stream)
    gateway.records(2)

    total = json.loads(gateway.report("--format", "json"))["total"]
    assert counters() == [prompt + total["prompt_tokens"], output + total["output_tokens"]]


def test_a_disconnect_stops_vllm(pool, start_gateway):
    engine = pool["vllm"]
    gateway = start_gateway(engine)
    before = engine.metric("vllm:generation_tokens_total")
    begin_long_stream(gateway.client, 1000, extra_body={"ignore_eos": True}).close()

    wait_for("vLLM to go idle", lambda: engine.metric("vllm:num_requests_running") == 0)
    assert 0 < engine.metric("vllm:generation_tokens_total") - before < 500
    assert gateway.records(1)[0]["outcome"] == "cancelled"


def test_a_limit_that_vllm_refuses_is_lowered(pool, start_gateway):
    ask = {"max_tokens": 32000, "stop": "."}
    with pytest.raises(openai.BadRequestError, match="cannot be greater than max_model_len"):
        chat(pool["vllm"].client, **ask)
    direct = chat(pool["vllm"].client, max_tokens=CONTEXT, stop=".")

    reply = chat(start_gateway(pool["vllm"]).client, **ask)
    assert (reply.text, reply.finish_reason) == (direct.text, "stop")


def test_vllm_truncates_a_prompt_when_asked_to(pool, start_gateway):
    gateway = start_gateway(pool["vllm"], tokenizer=SMOLLM2)
    long = user(filler(2 * CONTEXT))
    reply = chat(gateway.client, long, extra_body={"truncate_prompt_tokens": 50})
    assert reply.usage.prompt_tokens == 50


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_tools_move_on_from_a_vllm_without_a_parser(pool, start_gateway, choice):
    ask = {"tools": [tool("read_file", "path")], "tool_choice": choice}
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        chat(pool["vllm"].client, **ask)

    gateway = start_gateway(pool["vllm"], pool["llamacpp"], policy="round-robin")
    assert [chat(gateway.client, **ask).backend for _ in range(2)] == ["llamacpp"] * 2


def test_conversations_stay_on_their_data_parallel_ranks(start_engine, cleanup, tmp_path):
    speed = {
        "base_ms": 10,
        "per_sequence_ms": 0.2,
        "per_1k_context_ms": 0.02,
        "prefill_tokens_per_s": 8000,
    }
    flags = ["--data-parallel-size=2", "--enable-prompt-tokens-details"]
    flags.append(f"--additional-config={json.dumps(speed)}")
    engine = start_engine("vllm-timed", *flags, KV_TOKENS=20_000, SLOTS=4)
    config = write_config(tmp_path, {engine: MODEL})
    gateway = cleanup.enter_context(Gateway(tmp_path, "--config", config))
    gateway.wait_until_ready(backends=2)
    ranks = [f"vllm-timed/rank{rank}" for rank in (0, 1)]

    def turn(topic, number):
        messages = user(f"Topic {topic}. {filler(600)}") + number * user(filler(70))
        # The client's choice of a rank has no effect.
        steer = {"X-data-parallel-rank": "0"}
        return chat(gateway.client, messages, extra_headers=steer)

    # A conversation begins on each rank, while the other is drained.
    for topic, other in enumerate(reversed(ranks)):
        url = f"{gateway.admin_url}/api/backends/{quote(other, safe='')}"
        page(f"{url}/drain", {})
        assert turn(topic, 0).backend == ranks[topic]
        page(f"{url}/resume", {})
    for number, topic in enumerate([0, 0, 1, 0, 1, 1], start=1):
        reply = turn(topic, number)
        assert reply.backend == ranks[topic]
        assert reply.usage.prompt_tokens_details.cached_tokens >= 576

    def counted_by_vllm():
        name = "vllm:prompt_tokens_total"
        return [metric(engine.url, name, f'engine="{rank}"') for rank in (0, 1)]

    records = gateway.records(8)
    recorded = [sum(r["prompt_tokens"] for r in records if r["backend"] == rank) for rank in ranks]
    wait_for("vLLM to count the same", lambda: counted_by_vllm() == recorded)

    def outside(rank):
        return gateway.metric("tailwise_backend_outside_requests", rank)

    direct = engine.client.chat.completions.create(
        model=MODEL,
        messages=user("[[tokens=1900]]"),
        stream=True,
        extra_headers={"X-data-parallel-rank": "1"},
    )
    with direct:
        wait_for("the outside request", lambda: [outside(rank) for rank in ranks] == [0, 1])


def test_vllm_bench_serve_has_no_failures(pool, start_gateway, tmp_path):
    gateway = start_gateway(*pool.values(), policy="least-requests")
    requests = 24
    flags = {
        "backend": "openai-chat",
        "endpoint": "/v1/chat/completions",
        "base-url": gateway.url,
        "model": MODEL,
        "tokenizer": SMOLLM2,
        "dataset-name": "random",
        "random-input-len": 64,
        "random-output-len": 8,
        "num-prompts": requests,
        "max-concurrency": 4,
        "result-filename": tmp_path / "result.json",
    }
    command = [INSTALLED / "vllm/bin/vllm", "bench", "serve", "--save-result"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    subprocess.run(command, env=os.environ | offline, check=True, timeout=2 * PATIENCE_S)

    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"]) == (requests, 0)
    records = gateway.records(requests)
    assert {record["outcome"] for record in records} == {"ok"}
    assert {record["backend"] for record in records} == set(pool)
    assert result["total_output_tokens"] == sum(r["output_tokens"] for r in records[-requests:])


def test_a_paused_vllm_is_woken_by_a_request_and_by_no_probe(start_engine, start_gateway):
    engine = start_engine("vllm", VLLM_SERVER_DEV_MODE=1)

    def pause():
        page(f"{engine.url}/sleep?level=0&mode=wait", {})

    pause()
    gateway = start_gateway(engine)
    [model] = json.loads(page(f"{gateway.admin_url}/api/backends/vllm"))["models"]
    assert not model["loaded"]
    assert engine.get("/is_sleeping") == {"is_sleeping": True}
    assert chat(gateway.client).finish_reason == "length"

    # The gateway has not seen this one.
    pause()
    assert chat(gateway.client, stream=True).finish_reason == "length"
    assert gateway.metric("tailwise_model_loads_total") == 2
