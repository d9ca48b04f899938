import pytest

from harness.gateway import Gateway
from harness.process import wait_for
from harness.replicas import Redis
from harness.stub import Stub


@pytest.fixture
def redis(request, cleanup, tmp_path):
    return cleanup.enter_context(Redis(tmp_path, kind=getattr(request, "param", "redis")))


@pytest.fixture
def stubs(cleanup):
    return [cleanup.enter_context(Stub()) for _ in range(4)]


@pytest.fixture
def start_replicas(cleanup, tmp_path_factory, redis):
    """Starts gateways over stubs named b0, b1 and so on, and waits until they know each other."""
    started = []

    def start(count, stubs, more="", timeout="30s"):
        lines = [f"backends.b{at}.url = '{stub.url}'" for at, stub in enumerate(stubs)]
        lines += [f"cluster.redis = 'redis://127.0.0.1:{redis.port}'"]
        lines += [f"cluster.timeout = '{timeout}'", "slo.ttft = '60s'", more]
        for _ in range(count):
            folder = tmp_path_factory.mktemp("replica")
            (folder / "tailwise.toml").write_text("\n".join(lines))
            gateway = cleanup.enter_context(Gateway(folder, "--config", folder / "tailwise.toml"))
            cleanup.callback(lambda gateway=gateway: print(gateway.log()))
            gateway.wait_until_ready(len(stubs))
            started.append(gateway)
        for gateway in started:
            wait_for(
                "the replicas to meet",
                lambda it=gateway: it.metric("tailwise_cluster_replicas") == len(started),
            )
        return started[-count:]

    return start
