import statistics

from harness.corpus import chats
from harness.engine import SMOLLM2
from harness.requests import chat

LESSONS, TRIALS = 50, 24


def errors(gateway):
    records = gateway.records(LESSONS + TRIALS)[LESSONS:]
    assert not any(record["prompt_tokens_estimated"] for record in records)
    return [abs(r["predicted_prompt_tokens"] / r["prompt_tokens"] - 1) for r in records]


def test_fifty_requests_teach_an_engines_count(engine, start_gateway):
    tokenizing = start_gateway(engine, tokenizer=SMOLLM2)
    estimating = start_gateway(engine)
    # The others refuse tools for this model.
    tools = engine.kind == "llamacpp"
    for _, request in [
        *chats(LESSONS, unseen=False, tools=tools),
        *chats(TRIALS, unseen=True, tools=tools),
    ]:
        # Back to back, so that the engine computes each prompt once.
        for gateway in (tokenizing, estimating):
            chat(gateway.client, max_tokens=1, **request)

    found = {"tokenizer": errors(tokenizing), "estimate": errors(estimating)}
    for counter, each in found.items():
        median, ninetieth = (statistics.quantiles(each, n=10)[index] for index in (4, 8))
        print(
            f"{engine.kind} {counter}: p50 {median:.1%}, p90 {ninetieth:.1%}, max {max(each):.1%}"
        )
    # vLLM names its model's folder, so the gateway finds the tokenizer there by itself.
    assert (estimating.metric("tailwise_tokenized_bytes_total") > 0) == (engine.kind == "vllm")
    assert max(found["tokenizer"]) <= 0.05
    assert max(found["estimate"]) <= 0.15
