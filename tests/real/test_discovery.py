"""A name with several addresses, through the system's resolver with a hosts file of its own."""

from pathlib import Path

from harness.gateway import Gateway
from harness.process import wait_for
from harness.replicas import begin, call
from harness.stub import Stub


def test_members_follow_dns_without_dropping_a_stream(cleanup, tmp_path, monkeypatch):
    first = cleanup.enter_context(Stub("127.0.0.2"))
    port = first.server_port
    second = cleanup.enter_context(Stub("127.0.0.3", port))
    hosts, config = tmp_path / "hosts", tmp_path / "tailwise.toml"

    def publish(*numbers):
        lines = "".join(f"127.0.0.{it} engines.test\n" for it in numbers)
        (tmp_path / "new").write_text(f"127.0.0.1 localhost\n{lines}")
        (tmp_path / "new").replace(hosts)

    def wait_for_members(*numbers):
        def members():
            return tuple(it for it in (2, 3) if gateway.metric("tailwise_backend_up", f".0.{it}:"))

        wait_for(f"the members {numbers}", lambda: members() == numbers, 60)

    publish(2)
    config.write_text(
        f"backends.pool = {{ url = 'http://engines.test:{port}', discover = 'dns' }}\n"
        "models.public = { backends.pool = 'm', policy = 'round-robin' }"
    )
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(next(Path("/usr/lib").glob("*/libnss_wrapper.so"))))
        patch.setenv("NSS_WRAPPER_HOSTS", str(hosts))
        gateway = cleanup.enter_context(Gateway(tmp_path, "--config", config))
    gateway.wait_until_ready(1)
    first.open.clear()
    running = begin(gateway, model="public")
    assert running.headers["x-tailwise-backend"] == f"pool/127.0.0.2:{port}"

    publish(2, 3)
    wait_for_members(2, 3)
    publish(3)
    wait_for_members(3)
    assert [call(gateway, model="public").status for _ in range(3)] == [200] * 3
    first.open.set()
    assert running.read().endswith(b"[DONE]\n\n")
    assert (len(first.seen), len(second.seen)) == (1, 3)
    assert second.hosts == {f"engines.test:{port}"}
