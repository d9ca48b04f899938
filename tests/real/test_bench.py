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


def test_a_system_prompt_cures_unlike_templates_and_real_prompts_are_not_kept(pool, tmp_path):
    (tmp_path / "prompts.txt").write_text("Tell me a long story about a lighthouse.\n")
    command = ["bench", *(f"--url={kind}={pool[kind].url}" for kind in ("llamacpp", "ollama"))]
    command += f"--model {MODEL} --prompts prompts.txt --output 2 --concurrency 1".split()
    command += ["--requests=1", "--repeats=1", "--warm-up=0", "--format=json"]

    def breaches(*flags):
        findings = json.loads(tailwise(*command, *flags, cwd=tmp_path).stdout)["findings"]
        return [it["evidence"] for it in findings if it["kind"] == "not_comparable"]

    # Only llama.cpp's template adds a default system prompt.
    [breach] = breaches()
    assert "chat templates" in breach
    assert breaches("--system", "You tell stories.", "--out", "result.json") == []
    result = (tmp_path / "result.json").read_text()
    assert "lighthouse" not in result
    assert "stories" not in result
    for target in json.loads(result)["targets"]:
        assert target["template"]
        assert 140e6 < target["weights_bytes"] < 150e6
