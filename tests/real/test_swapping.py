"""Engines with two models, and room for one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.process import PATIENCE_S, wait_for
from harness.requests import begin_long_stream, chat, user
from harness.swapping import MODELS, SwappingEngine
from harness.web import page


@pytest.fixture
def start(cleanup, tmp_path, start_gateway):
    def start(kind):
        engine = cleanup.enter_context(SwappingEngine(kind, tmp_path))
        engine.wait_until_ready()
        config = tmp_path / "tailwise.toml"
        config.write_text(
            f'backends.engine.url = "{engine.url}"\nlimits.queue_timeout = "{PATIENCE_S}s"'
        )
        return engine, start_gateway(engine, flags=["--config", config])

    return start


def status(gateway):
    return json.loads(page(f"{gateway.admin_url}/api/backends/engine"))


def test_ollama_loads_each_model_about_once_for_interleaved_requests(start):
    engine, gateway = start("ollama")

    def ask(model):
        return chat(gateway.client, user("Hi"), model=model, max_tokens=2, stream=True).models

    for model in MODELS:
        ask(model)
    wait_for("the limit to be learnt", lambda: status(gateway)["max_models"] == 1)
    assert engine.loads() == gateway.metric("tailwise_model_loads_total") == 2

    asked = MODELS * 6
    with ThreadPoolExecutor(len(asked)) as clients:
        assert list(clients.map(ask, asked)) == [{model} for model in asked]
    assert engine.loads() - 2 <= 3
    assert sum(model["loaded"] for model in status(gateway)["models"]) == 1


def test_llamacpps_router_is_not_made_to_evict_a_model_that_streams(start):
    _, gateway = start("llamacpp")
    assert status(gateway)["max_models"] == 1

    stream = begin_long_stream(gateway.client, 32)
    other = chat(gateway.client, user("Hi"), model=MODELS[1], max_tokens=2)
    assert [chunk.choices[0].finish_reason for chunk in stream if chunk.choices][-1] == "length"
    assert other.models == {MODELS[1]}
    records = gateway.records(2)
    assert [(record["outcome"], record["attempts"]) for record in records] == [("ok", 1)] * 2
