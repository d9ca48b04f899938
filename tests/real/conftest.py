import contextlib

import pytest

from harness.engine import MODEL, Engine
from harness.gateway import Gateway, write_config

# These two take part only in tests of `any_kind`, one at a time.
OUTSIDE_THE_POOL = ("lmdeploy", "sglang")


def pytest_addoption(parser):
    parser.addoption("--vllm", action="store_true", help="add real vLLM to the pool (9 GB)")
    for kind in OUTSIDE_THE_POOL:
        parser.addoption(f"--{kind}", action="store_true", help="add it to test_differential.py")


def engine_kinds(config, optional=("vllm",)):
    return ["llamacpp", "ollama", *(kind for kind in optional if config.getoption(f"--{kind}"))]


def every_kind(config):
    return engine_kinds(config, optional=("vllm", *OUTSIDE_THE_POOL))


def pytest_report_header(config):
    return (
        f"engines: {', '.join(every_kind(config))} (--vllm, --lmdeploy and --sglang add one each)"
    )


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_vllm.py" and not config.getoption("--vllm")) or None


def pytest_generate_tests(metafunc):
    """A test that takes `kind` or `engine` runs once for each engine of the pool."""
    if "kind" in metafunc.fixturenames:
        metafunc.parametrize("kind", engine_kinds(metafunc.config))
    if "any_kind" in metafunc.fixturenames:
        metafunc.parametrize("any_kind", every_kind(metafunc.config), scope="module")


@pytest.fixture(scope="session")
def pool(pytestconfig, tmp_path_factory):
    """The engines that tests share, by kind."""
    folder = tmp_path_factory.mktemp("engines")
    with contextlib.ExitStack() as stack:
        kinds = engine_kinds(pytestconfig)
        engines = {kind: stack.enter_context(Engine(kind, folder)) for kind in kinds}
        for engine in engines.values():
            engine.wait_until_ready()
        # Ollama tells a model's context only once it is loaded.
        engines["ollama"].client.completions.create(model=MODEL, prompt="Hi", max_tokens=1)
        yield engines


@pytest.fixture
def engine(pool, kind):
    return pool[kind]


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_engine(cleanup, tmp_path):
    """Starts an engine for one test alone."""

    def start(kind, *arguments, **settings):
        engine = cleanup.enter_context(Engine(kind, tmp_path, *arguments, **settings))
        engine.wait_until_ready()
        return engine

    return start


@pytest.fixture
def start_gateway(cleanup, tmp_path_factory):
    """Starts a gateway over engines, from a config file unless it is given `flags`."""

    def start(*engines, flags=None, names=None, **model_keys):
        folder = tmp_path_factory.mktemp("gateway")
        if flags is None:
            names = dict.fromkeys(engines, MODEL) | (names or {})
            flags = ["--config", write_config(folder, names, **model_keys)]
        gateway = cleanup.enter_context(Gateway(folder, *flags))
        cleanup.callback(lambda: print(gateway.log()))
        gateway.wait_until_ready(backends=len(engines))
        return gateway

    return start
