import pytest

from harness import node
from harness.engine import MODEL
from harness.requests import STORY, chat, user


def node_chat(gateway, **options):
    request = {"messages": user(STORY), "temperature": 0, "max_tokens": 4} | options
    return node.call(gateway.url, "chat.completions.create", **request)


def test_a_chat_is_the_engines_own_streamed_or_not(engine, start_gateway):
    chat(engine.client)
    direct = chat(engine.client)
    gateway = start_gateway(engine)
    [whole] = node_chat(gateway)
    *chunks, last = node_chat(gateway, stream=True, stream_options={"include_usage": True})

    assert whole["choices"][0]["message"]["content"] == direct.text
    assert "".join(it["choices"][0]["delta"].get("content") or "" for it in chunks) == direct.text
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    for reply in (whole, last):
        assert (reply["model"], reply["usage"]["completion_tokens"]) == (MODEL, 4)
    assert [record["outcome"] for record in gateway.records(2)] == ["ok", "ok"]


def test_embeddings_are_the_engines_own(pool, start_gateway):
    """This SDK asks for base64, and decodes it."""
    direct = pool["ollama"].client.embeddings.create(model=MODEL, input="a cat")
    [reply] = node.call(start_gateway(*pool.values()).url, "embeddings.create", input="a cat")
    assert reply["data"][0]["embedding"] == pytest.approx(direct.data[0].embedding, abs=0.01)


def test_the_sdk_raises_its_own_errors(pool, start_gateway):
    gateway = start_gateway(pool["llamacpp"])
    assert list(node_chat(gateway, model="absent")) == [
        {"raised": "NotFoundError", "status": 404, "code": "model_not_found"}
    ]
    assert list(node_chat(gateway, messages=7)) == [
        {"raised": "BadRequestError", "status": 400, "code": "invalid_request"}
    ]


def test_an_engine_killed_in_mid_stream_makes_the_sdk_raise(kind, start_engine, start_gateway):
    engine = start_engine(kind)
    stream = node_chat(start_gateway(engine), stream=True, max_tokens=1000)
    assert all("choices" in next(stream) for _ in range(3))
    engine.kill()
    assert list(stream)[-1] == {"raised": "APIError", "status": None, "code": "backend_error"}
