"""A server process on loopback, with its log."""

import contextlib
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

# Only a failing test waits this long. vLLM takes minutes to start on a busy machine.
PATIENCE_S = 600


def wait_for(what: str, probe: Callable[[], T | None], patience_s: float = PATIENCE_S) -> T:
    deadline = time.monotonic() + patience_s
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {patience_s} s for {what}")
        time.sleep(0.1)
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def fetch(url: str) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=PATIENCE_S) as reply:
        return str(reply.read().decode())


def metric(page: str, name: str, containing: str = "") -> int:
    """Sums a Prometheus metric's series. Raises if it has none."""
    series = (line.rpartition(" ") for line in page.splitlines() if containing in line)
    values = [float(value) for key, _, value in series if key.partition("{")[0] == name]
    if not values:
        raise KeyError(name)
    return round(sum(values))


class Process:
    """Leads its own process group, so that its children end with it."""

    def __init__(self, command: Sequence[object], log: Path, env: Mapping[str, object]) -> None:
        self.log_path = log
        with log.open("wb") as output:
            self.child = subprocess.Popen(
                [str(part) for part in command],
                env=os.environ | {name: str(value) for name, value in env.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_until(self, what: str, probe: Callable[[], T | None]) -> T:
        def attempt() -> T | None:
            if self.child.poll() is not None:
                raise RuntimeError(f"exited while waiting for {what}:\n{self.log()[-4000:]}")
            with contextlib.suppress(OSError):
                return probe()
            return None

        return wait_for(f"{what} (see {self.log_path})", attempt)

    def children(self) -> list[int]:
        listing = subprocess.run(["pgrep", "-P", str(self.child.pid)], capture_output=True)
        return [int(pid) for pid in listing.stdout.split()]

    def kill(self) -> None:
        if self.child.returncode is None:
            # Ollama's runner leads a group of its own.
            for leader in (*self.children(), self.child.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(leader, signal.SIGKILL)
            self.child.wait()
