import base64
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.corpus import passages
from harness.engine import CONTEXT, MODEL, SMOLLM2
from harness.requests import chat, filler, user

BASE64 = base64.b64encode(random.Random(0).randbytes(2100)).decode()
DUTCH = "\n\n".join(passages("dutch"))
COUNTING = pytest.mark.parametrize(
    "counting", [{"tokenizer": SMOLLM2}, {}], ids=["tokenizer", "estimate"]
)


def count(pool, text):
    reply = pool["llamacpp"].client.post("../tokenize", body={"content": text}, cast_to=object)
    return len(reply["tokens"])


def assert_refused(gateway, messages):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(gateway.client, messages)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_max_completion_tokens_holds(engine, start_gateway, stream):
    gateway = start_gateway(engine)
    assert chat(gateway.client, max_completion_tokens=5, stream=stream).finish_reason == "length"
    assert gateway.records(1)[0]["output_tokens"] == 5


def test_a_count_that_fits_nowhere_is_refused_at_once(pool, start_gateway):
    gateway = start_gateway(*pool.values(), tokenizer=SMOLLM2)
    assert_refused(gateway, user(filler(4 * CONTEXT)))
    assert gateway.records(1)[0]["attempts"] == 0


def test_without_a_tokenizer_the_engine_decides(engine, start_gateway):
    gateway = start_gateway(engine)
    sparse = "-" * (5 * CONTEXT)
    direct = chat(engine.client, user(sparse), max_tokens=1).usage.prompt_tokens
    assert chat(gateway.client, user(sparse), max_tokens=1).usage.prompt_tokens == direct
    assert_refused(gateway, user(filler(4 * CONTEXT)))


def test_a_backend_with_room_for_the_whole_limit_is_preferred(pool, start_engine, start_gateway):
    small = start_engine("ollama", CTX=256)
    chat(small.client)
    gateway = start_gateway(small, pool["llamacpp"], policy="round-robin")

    def backends(max_tokens):
        return {chat(gateway.client, max_tokens=max_tokens, stop=" ").backend for _ in range(2)}

    assert backends(max_tokens=1000) == {"llamacpp"}
    assert backends(max_tokens=10) == {"llamacpp", "ollama"}


@COUNTING
def test_ollama_never_truncates_a_prompt_that_is_just_too_long(pool, start_gateway, counting):
    gateway = start_gateway(pool["ollama"], **counting)
    assert_refused(gateway, user(filler(CONTEXT + 1)))
    turn = [*user(filler(CONTEXT // 8)), {"role": "assistant", "content": "Yes."}]
    assert_refused(gateway, [*turn * 8, *user("And then?")])


@COUNTING
def test_ollama_never_drops_the_start_of_a_history_in_dutch(pool, start_gateway, counting):
    turn = [*user(DUTCH), {"role": "assistant", "content": "Ja."}]
    # An estimate for English puts this well inside the context.
    history = [*turn * 7, *user("En toen?")]
    assert count(pool, DUTCH) * 7 > CONTEXT > len(DUTCH) * 7 / 3
    assert_refused(start_gateway(pool["ollama"], **counting), history)


@pytest.mark.parametrize(
    "text",
    [DUTCH * 7, "7" * 2100, "ภาษาไทย" * 180, "🦀🦑🪼" * 240, "xq zvk jjw " * 320, BASE64],
    ids=["dutch", "digits", "thai", "emoji", "letters", "base64"],
)
def test_ollama_never_truncates_text_that_is_denser_than_the_estimate(pool, start_gateway, text):
    assert count(pool, text) > CONTEXT
    assert_refused(start_gateway(pool["ollama"]), user(text))


@COUNTING
def test_ollama_never_truncates_before_its_model_is_loaded(start_engine, start_gateway, counting):
    engine = start_engine("ollama", CTX=512)
    gateway = start_gateway(engine, **counting)
    assert engine.get("/api/ps")["models"] == []

    assert_refused(gateway, user(filler(600)))
    assert gateway.client.models.retrieve(MODEL).max_model_len == 512
    assert chat(gateway.client, user(filler(100))).usage.prompt_tokens > 100


def test_a_prompt_too_long_for_ollama_goes_to_a_larger_context(pool, start_engine, start_gateway):
    small = start_engine("ollama", CTX=256)
    chat(small.client)
    gateway = start_gateway(small, pool["llamacpp"], policy="round-robin", tokenizer=SMOLLM2)
    for _ in range(2):
        reply = chat(gateway.client, user(filler(300)))
        assert (reply.backend, reply.usage.prompt_tokens > 300) == ("llamacpp", True)


def send_together(client, tag, stream):
    """Three requests that each fill over half of a 256-token context."""

    def succeeds(index):
        messages = user(f"{index} {tag} {filler(120)}. Now write a long story about that.")
        try:
            return bool(chat(client, messages, max_tokens=12, stream=stream).finish_reason)
        except openai.APIError:
            return False

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(succeeds, range(3)))


@pytest.mark.parametrize("stream", [False, True])
def test_llamacpps_shared_kv_pool_is_never_overfilled(start_engine, start_gateway, stream):
    engine = start_engine("llamacpp", CTX=256, SLOTS="default")
    assert engine.get("/props")["total_slots"] == 4
    gateway = start_gateway(engine, tokenizer=SMOLLM2)

    assert all(send_together(gateway.client, "routed", stream))
    assert [record["attempts"] for record in gateway.records(3)] == [1, 1, 1]
    assert not all(send_together(engine.client, "direct", stream)), "the load must overfill it"
