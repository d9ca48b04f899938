import contextlib
import json

import pytest

from harness.engine import INSTALLED, MODEL, MODEL_4_BIT, Engine
from harness.gateway import tailwise
from harness.process import run

WRONG_TEMPLATE = "[INST] {% for message in messages %}{{ message.content }} {% endfor %}[/INST]"
CAUSES = {"kernels": [], "template": ["template"], "weights": ["weights"], "cache": ["kv_cache"]}


def four_bit_weights(folder):
    """Stored in 8 bits, where llama.cpp runs them four times as fast. The file then has the name
    and the size of the reference's, so only the replies can give it away."""
    path = folder / "smollm2-135m-q8_0.gguf"
    quantize = INSTALLED / "llamacpp/bin/llama-quantize"
    run(quantize, "--allow-requantize", MODEL_4_BIT, path, "Q8_0")
    return str(path)


def verify(folder, engines):
    urls = [f"--url={name}={engine.url}" for name, engine in engines.items()]
    result = tailwise("verify", *urls, "--model", MODEL, "--format=json", cwd=folder)
    assert result.returncode == 3, result.stdout + result.stderr
    return {server["name"]: server for server in json.loads(result.stdout)["pools"][0]["servers"]}


@pytest.fixture(scope="module")
def servers(pool, tmp_path_factory):
    """One run for all, so that the reference is asked once."""
    folder = tmp_path_factory.mktemp("verify")
    cases = {
        # Plain attention in 32 bits, against the reference's flash attention in 16.
        "kernels": ("-fa", "off", "-ctk", "f32", "-ctv", "f32"),
        "template": ("--chat-template", WRONG_TEMPLATE),
        "weights": ("-m", four_bit_weights(folder)),
        "cache": ("-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0"),
    }
    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(Engine("llamacpp", folder, *flags))
            for name, flags in cases.items()
        }
        for engine in engines.values():
            engine.wait_until_ready()
        return verify(folder, {"reference": pool["llamacpp"], **engines})


@pytest.mark.parametrize("case", CAUSES)
def test_verify_names_the_cause_and_passes_other_kernels(servers, case):
    server, causes = servers[case], CAUSES[case]
    assert [difference["cause"] for difference in server["differences"]] == causes, server
    assert server["verdict"] == ("differs" if causes else "same")
    # A gap of nothing would mean that the flags had changed no kernel.
    assert server["gap"]["overall"] > 0
