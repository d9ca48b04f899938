import openai
import pytest

from harness.engine import MODEL
from harness.gateway import always_translating
from harness.requests import STORY

REQUEST = {"model": MODEL, "input": STORY, "temperature": 0, "max_output_tokens": 4}
PUBLIC = {"model": "team/chat"}


def test_a_response_is_the_engines_own_streamed_or_not(engine, start_gateway):
    request = REQUEST | {"instructions": "Answer briefly."}
    engine.client.responses.create(**request)
    direct = engine.client.responses.create(**request)
    gateway = start_gateway(engine, public_name=PUBLIC["model"])
    whole = gateway.client.responses.create(**request | PUBLIC)
    events = list(gateway.client.responses.create(**request | PUBLIC, stream=True))

    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert whole.output_text == "".join(deltas) == direct.output_text != ""
    assert events[0].type == "response.created"
    counts = (direct.usage.input_tokens, 4)
    for response in (whole, events[-1].response):
        assert response.model == PUBLIC["model"]
        assert (response.usage.input_tokens, response.usage.output_tokens) == counts
    for record in gateway.records(2):
        assert (record["endpoint"], record["outcome"]) == ("responses", "ok")
        assert (record["prompt_tokens"], record["output_tokens"]) == counts


def test_a_translated_response_is_the_same_as_the_engines_own(engine, start_gateway, tmp_path):
    request = REQUEST | {"instructions": "Answer at length.", "max_output_tokens": 12}
    engine.client.responses.create(**request | {"max_output_tokens": 1})
    direct = engine.client.responses.create(**request)
    gateway = start_gateway(engine, flags=always_translating(tmp_path, engine))
    whole = gateway.client.responses.create(**request)
    with gateway.client.responses.stream(**request) as stream:
        *_, last = stream

    for response in (whole, last.response):
        assert response.output_text == direct.output_text != ""
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.usage.total_tokens == direct.usage.input_tokens + 12
    assert [record["translated"] for record in gateway.records(2)] == [1, 1]


def test_a_response_that_was_not_kept_cannot_be_continued(engine, start_gateway):
    """Ollama itself would answer, without the earlier turn."""
    responses = start_gateway(engine).client.responses
    first = responses.create(**REQUEST)
    with pytest.raises(openai.BadRequestError, match=r"does not (keep|support)"):
        responses.create(**REQUEST, previous_response_id=first.id)
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        responses.create(**REQUEST, previous_response_id="resp_unknown")


def test_an_engine_killed_in_mid_stream_makes_the_sdk_raise(kind, start_engine, start_gateway):
    engine = start_engine(kind)
    gateway = start_gateway(engine)
    stream = gateway.client.responses.create(**REQUEST | {"max_output_tokens": 1000}, stream=True)
    next(event for event in stream if event.type == "response.output_text.delta")
    engine.kill()
    with pytest.raises(openai.APIError) as failure:
        list(stream)
    assert failure.value.code == "backend_error"
    assert gateway.records(1)[0]["outcome"] == "error"
