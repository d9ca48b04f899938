"""Collected only with --vllm."""

import json
import os
import subprocess

import openai
import pytest

from harness.corpus import tool
from harness.engine import CONTEXT, INSTALLED, MODEL, SMOLLM2
from harness.process import PATIENCE_S, wait_for
from harness.requests import begin_long_stream, chat, filler, user
from harness.web import page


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
