import anthropic
import pytest

from harness.engine import CONTEXT, MODEL
from harness.gateway import always_translating, write_config
from harness.process import PATIENCE_S
from harness.requests import STORY, filler, user

PROMPT = {"model": MODEL, "system": "Answer at length.", "messages": user(STORY)}
REQUEST = PROMPT | {"max_tokens": 4, "extra_body": {"temperature": 0}}
LONG = REQUEST | {"max_tokens": 1000, "stream": True}
PUBLIC = {"model": "team/chat"}


def messages(server, key="unused"):
    client = anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, timeout=PATIENCE_S
    )
    return client.messages


def prompt_tokens(message):
    return message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)


def test_a_message_is_the_engines_own_streamed_or_not(engine, start_gateway):
    messages(engine).create(**REQUEST)
    direct = messages(engine).create(**REQUEST)
    gateway = start_gateway(engine, public_name=PUBLIC["model"])
    whole = messages(gateway).create(**REQUEST | PUBLIC)
    with messages(gateway).stream(**REQUEST | PUBLIC) as stream:
        assert "".join(stream.text_stream) == direct.content[0].text != ""
        streamed = stream.get_final_message()

    counts = (prompt_tokens(direct), 4)
    for message in (whole, streamed):
        assert [block.text for block in message.content] == [direct.content[0].text]
        assert (message.model, message.stop_reason) == (PUBLIC["model"], "max_tokens")
        assert (prompt_tokens(message), message.usage.output_tokens) == counts
    for record in gateway.records(2):
        assert (record["endpoint"], record["outcome"]) == ("messages", "ok")
        assert (record["prompt_tokens"], record["output_tokens"]) == counts


def test_a_translated_message_is_the_same_as_the_engines_own(engine, start_gateway, tmp_path):
    request = REQUEST | {"max_tokens": 12}
    messages(engine).create(**REQUEST)
    direct = messages(engine).create(**request)
    gateway = start_gateway(engine, flags=always_translating(tmp_path, engine))
    whole = messages(gateway).create(**request)
    with messages(gateway).stream(**request) as stream:
        streamed = stream.get_final_message()

    for message in (whole, streamed):
        assert [block.text for block in message.content] == [direct.content[0].text]
        assert message.stop_reason == direct.stop_reason == "max_tokens"
        assert (prompt_tokens(message), message.usage.output_tokens) == (prompt_tokens(direct), 12)
    assert [record["translated"] for record in gateway.records(2)] == [1, 1]


def test_a_translated_prefill_is_continued_from_the_cache(pool, start_gateway, tmp_path):
    engine = pool["llamacpp"]
    client = messages(start_gateway(engine, flags=always_translating(tmp_path, engine)))
    whole, start = (client.create(**REQUEST | {"max_tokens": limit}) for limit in (8, 4))
    prefilled = [*user(STORY), {"role": "assistant", "content": start.content}]
    rest = client.create(**REQUEST | {"messages": prefilled})

    assert start.content[0].text + rest.content[0].text == whole.content[0].text
    assert rest.usage.cache_read_input_tokens >= prompt_tokens(start) - 1


def test_a_second_llamacpp_finishes_the_same_message(pool, start_engine, start_gateway):
    doomed, survivor = start_engine("llamacpp"), pool["llamacpp"]
    backends = [f"--backend={engine.url}" for engine in (doomed, survivor)]
    gateway = start_gateway(doomed, survivor, flags=[*backends, "--policy=round-robin"])
    request = REQUEST | {"max_tokens": 32, "system": anthropic.omit}
    unbroken = messages(survivor).create(**request)

    for _ in range(2):
        with messages(gateway).stream(**request) as stream:
            if doomed.url.endswith(stream.response.headers["x-tailwise-backend"]):
                doomed.kill()
                resumed = stream.get_final_message()
                break

    assert gateway.metric("tailwise_broken_streams_total", 'result="resumed"') == 1
    assert [block.text for block in resumed.content] == [unbroken.content[0].text]
    assert (prompt_tokens(resumed), resumed.usage.output_tokens) == (prompt_tokens(unbroken), 32)


def test_tokens_are_counted_by_an_engine_that_can(pool, start_gateway):
    """Ollama has no such route."""
    direct = messages(pool["llamacpp"]).count_tokens(**PROMPT).input_tokens
    gateway = start_gateway(pool["llamacpp"], pool["ollama"], policy="round-robin")
    for _ in range(3):
        assert messages(gateway).count_tokens(**PROMPT).input_tokens == direct > 0
    served = [messages(gateway).with_raw_response.create(**REQUEST) for _ in range(2)]
    assert {reply.headers["x-tailwise-backend"] for reply in served} == {"llamacpp", "ollama"}


def test_on_ollama_alone_the_gateway_counts(pool, start_gateway):
    gateway = start_gateway(pool["ollama"])
    read = messages(gateway).create(**REQUEST).usage.input_tokens
    assert messages(gateway).count_tokens(**PROMPT).input_tokens == pytest.approx(read, rel=0.2)


def test_the_sdk_lists_the_models(pool, start_gateway):
    client = anthropic.Anthropic(base_url=start_gateway(pool["llamacpp"]).url, api_key="unused")
    (model,) = client.models.list()
    assert (model.id, model.display_name, model.type) == ("smollm2", "smollm2", "model")
    assert model.created_at.year > 2020


def test_a_prompt_over_the_context_is_refused(engine, start_gateway):
    with pytest.raises(anthropic.BadRequestError, match="context"):
        messages(start_gateway(engine)).create(**REQUEST | {"messages": user(filler(2 * CONTEXT))})


def test_the_sdk_raises_its_own_errors(pool, start_gateway, tmp_path):
    config = write_config(tmp_path, {pool["llamacpp"]: MODEL})
    tenant = 't = { keys = ["k"], max_concurrency = 1, max_queue = 0 }'
    config.write_text(f"{config.read_text()}\n[tenants]\n{tenant}")
    gateway = start_gateway(pool["llamacpp"], flags=["--config", config])

    def refusal(error, key="k", **changes):
        with pytest.raises(error) as failure:
            messages(gateway, key).create(**REQUEST | changes)
        assert failure.value.body["type"] == "error"
        return failure.value.body["error"]["type"]

    assert refusal(anthropic.AuthenticationError, key="wrong") == "authentication_error"
    assert refusal(anthropic.NotFoundError, model="absent") == "not_found_error"
    assert refusal(anthropic.BadRequestError, messages=None) == "invalid_request_error"
    with messages(gateway, "k").create(**LONG):
        assert refusal(anthropic.RateLimitError) == "rate_limit_error"


def test_an_engine_killed_in_mid_stream_makes_the_sdk_raise(kind, start_engine, start_gateway):
    engine = start_engine(kind)
    gateway = start_gateway(engine)
    stream = messages(gateway).create(**LONG)
    next(event for event in stream if event.type == "content_block_delta")
    engine.kill()
    with pytest.raises(anthropic.APIStatusError) as failure:
        list(stream)
    assert failure.value.body["error"]["code"] == "backend_error"
    assert gateway.records(1)[0]["outcome"] == "error"
