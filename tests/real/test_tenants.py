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
        return lambda key: gateway.client.with_options(api_key=key)

    return start


def test_the_sdk_raises_its_own_errors_for_keys_and_caps(pool, start_with_tenants):
    tenants = 't = { keys = ["k"], max_concurrency = 1, max_queue = 0 }'
    client = start_with_tenants(pool["llamacpp"], tenants)
    with pytest.raises(openai.AuthenticationError):
        chat(client("wrong"))
    with begin_long_stream(client("k"), 500), pytest.raises(openai.RateLimitError) as refusal:
        chat(client("k"))
    assert refusal.value.code == "concurrency_limit_exceeded"


def test_a_private_cache_is_served_everywhere_and_private_on_vllm(engine, start_with_tenants):
    tenants = 'a = { keys = ["a"], private_cache = true }\nb.keys = ["b"]'
    client = start_with_tenants(engine, tenants)
    prompt = user(f"Private on {engine.kind}. {filler(300)}")
    usages = [chat(client(key), prompt).usage for key in "aba"]
    assert all(usage.prompt_tokens > 256 for usage in usages)
    if engine.kind == "vllm":
        details = [usage.prompt_tokens_details for usage in usages]
        assert [bool(it and it.cached_tokens) for it in details] == [False, False, True]
