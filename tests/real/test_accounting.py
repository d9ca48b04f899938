import json

from harness.engine import MODEL
from harness.requests import OPENING, STORY, chat, complete, user

MODES = [{}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}]


def send_mix(client, modes):
    replies = []
    for index, mode in enumerate(modes):
        text = f"{STORY} Make it {'very ' * index}sad."
        replies.append(chat(client, user(text), max_tokens=3 + index, **mode))
        replies.append(complete(client, f"{text} {OPENING}", max_tokens=5 + index, **mode))
    return replies


def reported_row(gateway, requests):
    records = gateway.records(requests)
    assert not any(r["prompt_tokens_estimated"] or r["output_tokens_estimated"] for r in records)
    [row] = json.loads(gateway.report("--by", "backend", "--format", "json"))["groups"]
    assert (row["requests"], row["errors"]) == (requests, 0)
    return row


def test_the_reports_totals_are_what_the_engine_says_when_asked_directly(engine, start_gateway):
    gateway = start_gateway(engine)
    routed = send_mix(gateway.client, MODES)
    direct = send_mix(engine.client, [{}] * len(MODES))

    row = reported_row(gateway, len(routed))
    assert row["prompt_tokens"] == sum(reply.usage.prompt_tokens for reply in direct)
    assert row["output_tokens"] == sum(reply.usage.completion_tokens for reply in direct)


def test_the_reports_totals_are_llamacpps_counters(start_engine, start_gateway):
    engine = start_engine("llamacpp")
    gateway = start_gateway(engine)

    row = reported_row(gateway, len(send_mix(gateway.client, MODES)))
    assert row["cached_tokens"] > 0
    computed = row["prompt_tokens"] - row["cached_tokens"]
    assert computed == engine.metric("llamacpp:prompt_tokens_total")
    assert row["output_tokens"] == engine.metric("llamacpp:tokens_predicted_total")


def test_a_stream_that_did_not_ask_for_usage_gets_no_usage_chunk(engine, start_gateway):
    gateway = start_gateway(engine)
    stream = gateway.client.chat.completions.create(
        model=MODEL, messages=user(STORY), max_tokens=4, temperature=0, stream=True
    )
    assert all(chunk.choices and chunk.usage is None for chunk in stream)
    [record] = gateway.records(1)
    assert (record["output_tokens"], record["output_tokens_estimated"]) == (4, 0)
    assert 0 < record["ttft_us"] <= record["e2e_us"]
