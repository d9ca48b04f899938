import pytest
from image import built_image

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


def emulated(folder):
    with start("tailwise", "emulate", "--profile=vllm-4090", ANY_PORTS[0], cwd=folder) as engine:
        yield engine.logged(r"(?m)^(http://\S+)\n")[1]


@pytest.fixture(scope="session")
def engine_url(tmp_path_factory):
    yield from emulated(tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="module")
def twin_url(tmp_path_factory):
    yield from emulated(tmp_path_factory.mktemp("twin"))


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    with built_image(tmp_path_factory.mktemp("image")) as image:
        yield image
