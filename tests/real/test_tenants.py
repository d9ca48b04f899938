import openai
import pytest

from harness.gateway import write_config
from harness.requests import begin_long_stream, chat, filler, user


@pytest.fixture
def start_with_tenants(start_gateway, tmp_path):
    def start(engine, tenants):
        config = write_config(tmp_path, {engine: "smollm2"})
        config.write_text(f"{config.read_text()}\n[tenants]\n{tenants}")
        gateway = start_gateway(engine, flags=["--config", config])
        return gateway, lambda key: gateway.client.with_options(api_key=key)

    return start


def test_the_sdk_raises_its_own_errors_for_keys_and_caps(pool, start_with_tenants):
    tenants = 't = { keys = ["k"], max_concurrency = 1, max_queue = 0 }'
    _, client = start_with_tenants(pool["llamacpp"], tenants)
    with pytest.raises(openai.AuthenticationError):
        chat(client("wrong"))
    with begin_long_stream(client("k"), 500), pytest.raises(openai.RateLimitError) as refusal:
        chat(client("k"))
    assert refusal.value.code == "concurrency_limit_exceeded"


def test_no_tenant_sees_a_hit_on_anothers_prompt(engine, start_with_tenants):
    gateway, client = start_with_tenants(engine, 'a.keys = ["a"]\nb.keys = ["b"]')
    prompt = user(f"Private on {engine.kind}. {filler(300)}")
    ask = {"model": "smollm2", "messages": prompt, "max_tokens": 1}
    replies = [client(key).chat.completions.create(**ask) for key in "aba"]

    assert all(reply.usage.prompt_tokens > 256 for reply in replies)
    details = [reply.usage.prompt_tokens_details for reply in replies]
    shown = [bool(it and it.cached_tokens) for it in details]
    assert shown == [False, False, engine.kind == "vllm"]
    assert all("timings" not in reply.model_extra for reply in replies)
    if engine.kind == "llamacpp":
        # There was a hit to hide.
        assert gateway.records(3)[1]["cached_tokens"] > 256
