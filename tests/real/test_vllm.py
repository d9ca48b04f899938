"""Collected only with --vllm."""

import json
import os
import subprocess

from harness.engine import INSTALLED, MODEL, SMOLLM2
from harness.process import PATIENCE_S, wait_for
from harness.requests import begin_long_stream, chat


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
