import json
import re

from harness.engine import CONTEXT, MODEL, SMOLLM2
from harness.gateway import tailwise, write_config

FACTS = {
    "llamacpp": [r"engine +llamacpp \(version b\d", r"slots +2\n", r"KV tokens +4096\n"],
    "ollama": [r"engine +ollama \(version 0\.24\.0\)", r"slots +unknown"],
    "vllm": [r"engine +vllm \(version 0\.35\.0\)", r"KV tokens +\d+\n", r"load +0 running"],
}


def check(folder, names, flags=("--passive",), **model_keys):
    config = write_config(folder, names, **model_keys)
    return tailwise("check", "--config", config, *flags, cwd=folder)


def warnings(result):
    return "\n".join(re.findall(r"^warning: .*", result.stdout, re.MULTILINE))


def test_check_finds_an_engines_facts(engine, tmp_path):
    result = check(tmp_path, {engine: MODEL})
    assert result.returncode == 0, result.stdout
    assert engine.kind == "vllm" or re.search(r"weights +Q8_0, 13\d", result.stdout)
    for fact in [*FACTS[engine.kind], rf"model +smollm2\S* \(context {CONTEXT}\)"]:
        assert re.search(fact, result.stdout), result.stdout


def test_check_warns_of_one_slot_ram_and_no_tokenizer(pool, tmp_path):
    # A starved machine may blur the times of one try.
    for _ in range(4):
        found = warnings(check(tmp_path, {pool["ollama"]: MODEL}, flags=()))
        if "one slot" in found:
            break
    assert "raise OLLAMA_NUM_PARALLEL" in found
    assert "in RAM" in found
    assert "no tokenizer" in found


def test_check_warns_of_a_shared_kv_pool_only_where_there_is_one(pool, start_engine, tmp_path):
    shared = start_engine("llamacpp", SLOTS="default")
    assert f"share {CONTEXT} KV tokens" in warnings(check(tmp_path, {shared: MODEL}))
    assert warnings(check(tmp_path, {pool["llamacpp"]: MODEL}, tokenizer=SMOLLM2)) == ""


def test_check_finds_the_flags_of_a_misconfigured_llamacpp(pool, start_engine, tmp_path):
    odd = start_engine("llamacpp", "--no-cache-prompt", "--temp", "2", "--chat-template", "llama2")
    # Of two that differ, the second by name is held against the first.
    config = tmp_path / "tailwise.toml"
    config.write_text(f'[backends]\na.url = "{pool["llamacpp"].url}"\nb.url = "{odd.url}"\n')
    result = tailwise("check", "--config", config, "--strict", "--format=json", cwd=tmp_path)
    assert result.returncode == 3, result.stderr
    kinds = {"prefix_cache_off", "unlike_sampling", "unlike_template"}
    found = [it for it in json.loads(result.stdout)["warnings"] if it["kind"] in kinds]
    assert {it["kind"] for it in found} == kinds
    assert {it["backend"] for it in found} == {"b"}


def test_check_does_not_load_a_model(start_engine, tmp_path):
    engine = start_engine("ollama")
    result = check(tmp_path, {engine: MODEL}, flags=())
    assert "unknown until it is loaded" in warnings(result)
    assert re.search(r"weights +Q8_0", result.stdout)
    assert engine.get("/api/ps")["models"] == []


def test_check_fails_on_a_model_that_the_engine_lacks(pool, tmp_path):
    result = check(tmp_path, {pool["ollama"]: "smollm3"})
    assert result.returncode != 0
    assert "it lists: smollm2:latest" in result.stdout
