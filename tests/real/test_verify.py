import contextlib
import json

import pytest

from harness.engine import MODEL, MODEL_4_BIT, Engine
from harness.gateway import tailwise

WRONG_TEMPLATE = "[INST] {% for message in messages %}{{ message.content }} {% endfor %}[/INST]"
# llama.cpp's flags, and the causes that verify must name.
CASES = {
    "kernels": (["-fa", "off", "-ub", "32"], []),
    "template": (["--chat-template", WRONG_TEMPLATE], ["template"]),
    "weights": (["-m", str(MODEL_4_BIT)], ["weights"]),
    "cache": (["-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0"], ["kv_cache"]),
}


def verify(folder, engines):
    urls = [f"--url={name}={engine.url}" for name, engine in engines.items()]
    result = tailwise("verify", *urls, "--model", MODEL, "--format=json", cwd=folder)
    assert result.returncode == 3, result.stdout + result.stderr
    return {server["name"]: server for server in json.loads(result.stdout)["pools"][0]["servers"]}


@pytest.fixture(scope="module")
def servers(pool, tmp_path_factory):
    """One run for all, so that the reference is asked once."""
    folder = tmp_path_factory.mktemp("verify")
    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(Engine("llamacpp", folder, *flags))
            for name, (flags, _) in CASES.items()
        }
        for engine in engines.values():
            engine.wait_until_ready()
        return verify(folder, {"reference": pool["llamacpp"], **engines})


@pytest.mark.parametrize("case", CASES)
def test_verify_names_the_cause_and_passes_other_kernels(servers, case):
    server, causes = servers[case], CASES[case][1]
    assert [difference["cause"] for difference in server["differences"]] == causes, server
    assert server["verdict"] == ("differs" if causes else "same")
    # A gap of nothing would mean that the flags had changed no kernel.
    assert server["gap"]["overall"] > 0
