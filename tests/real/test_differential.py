"""What an engine serves when it is called directly, it serves through the gateway."""

import contextlib
from dataclasses import dataclass, replace

import pytest

from harness.differential import shapes, sizes
from harness.differential.answer import Answer, send
from harness.differential.case import CONTEXT, limit_key
from harness.differential.texts import Texts
from harness.engine import MODEL, SMOLLM2, Engine
from harness.gateway import Gateway, write_config

FAMILIES = (
    sizes.prompts,
    sizes.histories,
    sizes.limits,
    sizes.truncation,
    sizes.other_inputs,
    shapes.fields,
    shapes.spellings,
    shapes.tools_and_images,
    shapes.agents,
)
# The more that an engine serves, the more is compared.
ARGUMENTS = {
    "llamacpp": ["--embeddings", "--pooling", "mean"],
    "vllm": ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
    "lmdeploy": ["--enable-prefix-caching", "--tool-call-parser", "qwen2d5"],
}
TRUNCATED = Answer(200, "after it left out part of the prompt")


@dataclass
class Setup:
    engine: Engine
    gateways: dict[str, Gateway]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    with Engine("llamacpp", tmp_path_factory.mktemp("tokenizer")) as engine:
        engine.wait_until_ready()
        yield Texts(engine)


@pytest.fixture(scope="module")
def setup(any_kind, tmp_path_factory):
    """The gateways last for all families, so what one request teaches them meets the later ones."""
    folder = tmp_path_factory.mktemp(any_kind)
    with contextlib.ExitStack() as stack:
        engine = Engine(
            any_kind, folder, *ARGUMENTS.get(any_kind, []), CTX=CONTEXT, SLOTS=1, TOOLS=1
        )
        stack.enter_context(engine).wait_until_ready()
        config = write_config(folder, {engine: MODEL}, tokenizer=SMOLLM2)
        gateways = {}
        for name, flags in (
            ("default", ["--backend", engine.url]),
            ("tokenizer", ["--config", config]),
        ):
            gateways[name] = stack.enter_context(Gateway(tmp_path_factory.mktemp(name), *flags))
            gateways[name].wait_until_ready(backends=1)
        yield Setup(engine, gateways)


def is_truncated(engine, case):
    if engine.kind != "ollama" or case.text_tokens < CONTEXT // 2 or case.asks_for_truncation():
        return False
    if case.text_tokens > CONTEXT:
        return True
    whole = replace(case, body=case.body | {"stream": False, limit_key(case.path): 1})
    read = send(engine.url, whole).prompt_tokens
    # It drops whole messages, or cuts one to fill the context. No case fills it exactly.
    return read is not None and (read < case.text_tokens or read == CONTEXT)


def ask_directly(engine, case):
    if is_truncated(engine, case):
        return TRUNCATED
    answer, lowered = send(engine.url, case), case.with_lowest_limit()
    # An output limit is a ceiling, so the gateway lowers one that the engine refuses.
    return answer if answer.served or lowered.body == case.body else send(engine.url, lowered)


def fault(direct, routed):
    if direct is TRUNCATED:
        refused = routed.status == 400 or "context_length_exceeded" in (routed.error or "")
        return None if refused else "the engine truncates it, and the gateway did not refuse it"
    if direct.served and not routed.served:
        return "only the engine serves it"
    if direct.served and direct.prompt_tokens != routed.prompt_tokens:
        return "the engine read another prompt"
    if 400 <= direct.status < 500 <= routed.status:
        return "a client's error became a server's, which clients retry"
    return None


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_the_gateway_serves_what_the_engine_serves(setup, texts, family):
    faults, served = [], 0
    for case in family(texts):
        direct = ask_directly(setup.engine, case)
        served += direct.served
        print(f"{case.name}: {direct}")
        for name, gateway in setup.gateways.items():
            # With fewer bytes than the context has tokens, the way of counting decides nothing.
            if name == "tokenizer" and len(case.encode()) < CONTEXT:
                continue
            routed = send(gateway.url, case)
            if found := fault(direct, routed):
                faults.append(f"{case.name}: {found}\n  engine: {direct}\n  {name}: {routed}")

    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    # Only vLLM and Ollama truncate.
    assert served or family is sizes.truncation, "nothing was compared"
    assert [it.metric("tailwise_backend_up") for it in setup.gateways.values()] == [1, 1]
