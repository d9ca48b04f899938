import pytest

from harness.gateway import ANY_PORTS
from harness.process import start


def pytest_addoption(parser):
    parser.addoption("--installed", help="a binary from `cargo install`, to try beside the archive")
    parser.addoption("--wheel", help="a wheel, to try with pip and uvx")


def pytest_generate_tests(metafunc):
    if "program" in metafunc.fixturenames:
        ways = ["archive"]
        ways += ["cargo"] if metafunc.config.getoption("installed") else []
        ways += ["pip", "uvx"] if metafunc.config.getoption("wheel") else []
        metafunc.parametrize("program", ways, indirect=True)


@pytest.fixture(scope="session")
def engine_url(tmp_path_factory):
    command = ("tailwise", "emulate", "--profile=vllm-4090", ANY_PORTS[0])
    with start(*command, cwd=tmp_path_factory.mktemp("engine")) as engine:
        yield engine.logged(r"(?m)^(http://\S+)\n")[1]
