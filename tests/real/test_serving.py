import json

import pytest

from harness.engine import CONTEXT, MODEL
from harness.requests import chat, complete

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def test_backend_flags_and_a_report_are_all_it_takes(pool, start_gateway):
    flags = [part for engine in pool.values() for part in ("--backend", engine.url)]
    gateway = start_gateway(*pool.values(), flags=flags)
    replies = [chat(gateway.client), chat(gateway.client, **WITH_USAGE)]
    gateway.records(len(replies))

    assert [model.id for model in gateway.client.models.list()] == [MODEL]
    table = gateway.report("--by", "backend")
    assert all(reply.backend in table for reply in replies)
    report = json.loads(gateway.report("--by", "backend", "--format", "json"))
    assert {row["backend"] for row in report["groups"]} == {reply.backend for reply in replies}
    total = report["total"]
    assert (total["requests"], total["errors"], total["output_tokens"]) == (2, 0, 8)


def test_discovered_names_form_one_pool(pool, start_gateway):
    flags = [part for engine in pool.values() for part in ("--backend", engine.url)]
    gateway = start_gateway(*pool.values(), flags=[*flags, "--policy", "round-robin"])
    for _ in pool:
        assert chat(gateway.client).models == {MODEL}
    assert {record["engine"] for record in gateway.records(len(pool))} == set(pool)


@pytest.mark.parametrize("ask", [chat, complete])
@pytest.mark.parametrize("options", [{}, WITH_USAGE], ids=["whole", "stream"])
def test_a_reply_is_the_engines_own(engine, start_gateway, ask, options):
    # Both replies come from a warm cache, so that their arithmetic is the same.
    ask(engine.client)
    direct = ask(engine.client, **options)
    routed = ask(start_gateway(engine).client, **options)

    assert routed.text == direct.text != ""
    assert (routed.backend, routed.finish_reason) == (engine.kind, "length")
    assert routed.usage.prompt_tokens == direct.usage.prompt_tokens
    assert routed.usage.completion_tokens == 4


@pytest.mark.parametrize("ask", [chat, complete])
def test_one_public_name_covers_engines_that_call_it_other_things(
    pool, start_engine, start_gateway, ask
):
    engines = pool | {"llamacpp": start_engine("llamacpp", ALIAS="small-q8")}
    gateway = start_gateway(
        *engines.values(),
        names={engines["llamacpp"]: "small-q8", engines["ollama"]: "smollm2:latest"},
        public_name="team/chat",
        policy="round-robin",
    )
    assert [model.id for model in gateway.client.models.list()] == ["team/chat"]
    for stream in (False, True):
        replies = [ask(gateway.client, model="team/chat", stream=stream) for _ in engines]
        assert {reply.backend for reply in replies} == set(engines)
        assert all(reply.models == {"team/chat"} and reply.text for reply in replies)


def test_models_are_listed_with_their_context(engine, start_gateway):
    models = start_gateway(engine).client.models
    assert [(model.id, model.max_model_len) for model in models.list()] == [(MODEL, CONTEXT)]
    assert models.retrieve(MODEL).context_length == CONTEXT


@pytest.mark.parametrize("options", [{}, WITH_USAGE], ids=["whole", "stream"])
def test_token_ids_go_only_to_engines_that_take_them(pool, start_gateway, options):
    gateway = start_gateway(*pool.values(), policy="round-robin")
    replies = [complete(gateway.client, [6403, 1980, 253, 655], **options) for _ in pool]

    assert {reply.backend for reply in replies} == set(pool) - {"ollama"}
    assert all(reply.text and reply.usage.prompt_tokens == 4 for reply in replies)
    for record in gateway.records(len(pool)):
        assert (record["attempts"], record["predicted_prompt_tokens"]) == (1, 4)


def embed(client):
    return client.embeddings.with_raw_response.create(model=MODEL, input=["a cat", "two dogs"])


def test_embeddings_find_the_one_engine_that_offers_them(pool, start_gateway):
    gateway = start_gateway(*pool.values(), policy="round-robin")
    for _ in pool:
        reply = embed(gateway.client)
        assert reply.headers["x-tailwise-backend"] == "ollama"
        assert [len(item.embedding) for item in reply.parse().data] == [576, 576]
    assert {chat(gateway.client).backend for _ in pool} == set(pool)


def test_embeddings_are_the_engines_own(start_engine, start_gateway):
    engine = start_engine("llamacpp", "--embeddings", "--pooling", "mean")
    gateway = start_gateway(engine)
    routed, direct = embed(gateway.client).parse(), embed(engine.client).parse()

    for ours, theirs in zip(routed.data, direct.data, strict=True):
        assert ours.embedding == pytest.approx(theirs.embedding, abs=0.01)
    assert gateway.records(1)[0]["prompt_tokens"] == direct.usage.prompt_tokens == 4
