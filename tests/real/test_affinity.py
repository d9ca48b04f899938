import pytest

from harness.requests import chat, filler, user


@pytest.mark.parametrize("policy", ["slo", "prefix"])
def test_a_second_turn_returns_to_its_warm_backend(pool, engine, start_gateway, policy):
    gateway = start_gateway(*pool.values(), policy=policy)
    # Nothing a client sends picks a backend, so open conversations until one starts on this one.
    # Under `slo` an engine gets one at least, as it is taken to be fast until it is measured.
    for turns in range(1, 4 * len(pool)):
        opening = user(f"{turns} {policy} {engine.kind}. Go on with this: {filler(150)}")
        first = chat(gateway.client, opening, stream=True, stream_options={"include_usage": True})
        if first.backend == engine.kind:
            break
    assert first.backend == engine.kind

    history = [*opening, {"role": "assistant", "content": first.text}, *user("And then?")]
    second = chat(gateway.client, history)

    assert second.backend == engine.kind
    record = gateway.records(turns + 1)[-1]
    assert record["predicted_cached_tokens"] >= 128
    if engine.kind == "ollama":
        assert record["cached_tokens"] is None
    else:
        assert record["cached_tokens"] == second.usage.prompt_tokens_details.cached_tokens >= 128
