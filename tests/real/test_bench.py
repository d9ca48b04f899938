import json

from harness.engine import MODEL, SMOLLM2
from harness.gateway import tailwise


def test_bench_sends_exact_lengths_and_finds_what_it_measured_on(engine, tmp_path):
    flags = f"--model {MODEL} --completions --input 50 --output 4 --concurrency 2 --requests 4"
    flags += " --repeats 1 --warm-up 1 --out result.json"
    command = ["bench", "--url", engine.url, "--tokenizer", SMOLLM2, *flags.split()]
    tailwise(*command, cwd=tmp_path).check_returncode()

    result = json.loads((tmp_path / "result.json").read_text())
    contract, requests = result["targets"][0], result["runs"][0]["requests"]
    assert (contract["engine"], contract["context"]) == (engine.kind, 2048)
    assert contract["quantization"] == (None if engine.kind == "vllm" else "Q8_0")
    assert [(it["error"], it["estimated"]) for it in requests] == [(None, False)] * 4
    # Ollama puts its template around a completion, and stops when the model does.
    if engine.kind != "ollama":
        assert {(it["prompt_tokens"], it["output_tokens"]) for it in requests} == {(50, 4)}
