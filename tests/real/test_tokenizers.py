import pytest

from harness.engine import GPT2, SMOLLM2
from harness.requests import complete

# SmolLM2 has a token for each digit. GPT-2 has one for " 2000".
TEXT = " 2000" * 8


@pytest.mark.parametrize("form", ["file", "folder", "hub"])
@pytest.mark.parametrize(
    ("folder", "hub_id", "tokens"),
    [(SMOLLM2, "HuggingFaceTB/SmolLM2-135M-Instruct", 40), (GPT2, "openai-community/gpt2", 8)],
    ids=["smollm2", "gpt2"],
)
def test_a_tokenizer_loads_and_counts(pool, start_gateway, folder, hub_id, tokens, form):
    source = {"file": folder / "tokenizer.json", "folder": folder, "hub": hub_id}[form]
    engine = pool["llamacpp"]
    gateway = start_gateway(engine, flags=["--backend", engine.url, "--tokenizer", source])
    complete(gateway.client, TEXT, max_tokens=1)

    assert gateway.metric("tailwise_tokenized_bytes_total") == len(TEXT)
    # Until it has learnt otherwise, the gateway allows for a start token.
    assert gateway.records(1)[0]["predicted_prompt_tokens"] == tokens + 1
