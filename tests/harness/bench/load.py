"""Builds and drives benches/load, the stub engine and load generator."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness import ROOT
from harness.process import HOST, is_listening, reserved_ports, start


def build(package: str, release: bool = True) -> Path:
    profile = ["--release"] if release else []
    subprocess.run(["cargo", "build", "--locked", "-qp", package, *profile], cwd=ROOT, check=True)
    target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    return target / ("release" if release else "debug") / package


@dataclass(frozen=True)
class Load:
    """The flags of `tailwise-load send`. Without a rate, the loop is closed."""

    prompt_tokens: int = 256
    chunks: int = 16
    gap_ms: int = 0
    stream: bool = False
    reuse: bool = True
    per_second: int | None = None
    requests: int | None = None


@dataclass(frozen=True)
class Sent:
    requests: int
    seconds: float
    ttft_p50_s: float
    ttft_p99_s: float
    worst_gap_s: float


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    keys: int = 1
    admin_port: int = 0

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def admin_url(self) -> str:
        return f"http://{HOST}:{self.admin_port}"


@dataclass(frozen=True)
class Loader:
    program: Path

    def command(self, verb: str, server: Server, **flags: Any) -> list[str]:
        command = [str(self.program), verb, f"--port={server.port}", f"--keys={server.keys}"]
        for name, value in flags.items():
            flag = "--" + name.replace("_", "-")
            if value is not None and value is not False:
                command.append(flag if value is True else f"{flag}={value}")
        return command

    def send(self, server: Server, load: Load, seconds: float) -> Sent:
        """Raises unless every reply is a whole success."""
        command = self.command("send", server, seconds=seconds, **asdict(load))
        return Sent(**json.loads(subprocess.check_output(command)))

    def prose(self, tokens: int) -> str:
        return str(json.loads(subprocess.check_output([self.program, "prose", str(tokens)])))

    @contextlib.contextmanager
    def stubs(self, count: int) -> Iterator[list[Server]]:
        """One process that listens as `count` backends."""
        with (
            reserved_ports(count) as ports,
            tempfile.TemporaryDirectory() as folder,
            start(self.program, "stub", *ports, cwd=Path(folder)) as stub,
        ):
            stub.wait_until(lambda: is_listening(ports[-1]))
            yield [Server(stub.pid, port) for port in ports]
