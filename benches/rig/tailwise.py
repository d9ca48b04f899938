"""Runs the binary, and the real engines that `tests/real/run` installs."""

import argparse
import contextlib
import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rig.processes import HOST, free_port, serving

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
ENGINES = Path(os.environ.get("TAILWISE_ENGINES", CACHE / "tailwise-engines"))
LOAD_TIMEOUT_S = 120


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--binary", type=Path, default=ROOT / "target/release/tailwise")
    return arguments


def figures(binary: Path, *arguments: object) -> Any:
    """The JSON that a command prints."""
    command = [str(part) for part in (binary, *arguments, "--format", "json")]
    return json.loads(subprocess.check_output(command))


@contextlib.contextmanager
def gateway(binary: Path, data_dir: Path, *arguments: object) -> Iterator[str]:
    """Yields its URL. Its journal is whole once the block has ended."""
    port = free_port()
    ports = ["--listen", f"{HOST}:{port}", "--admin-listen", f"{HOST}:{free_port()}"]
    data_dir.mkdir(exist_ok=True)
    command = [binary, "serve", *arguments, *ports, "--data-dir", data_dir]
    with serving(command, port, data_dir / "gateway.log"):
        wait_for(f"http://{HOST}:{port}/ready")
        yield f"http://{HOST}:{port}"


@contextlib.contextmanager
def engine(kind: str, log: Path, *flags: str, slots: int = 2) -> Iterator[str]:
    """Yields its URL once it answers."""
    if not (ENGINES / kind).is_dir():
        raise SystemExit(f"no engines in {ENGINES}; tests/real/run installs them")
    port = free_port()
    start = [ROOT / "tests/real/engines/start.sh", ENGINES, kind, port, *flags]
    with serving(["env", f"SLOTS={slots}", *start], port, log):
        wait_for(f"http://{HOST}:{port}/v1/models")
        yield f"http://{HOST}:{port}"


def wait_for(url: str) -> None:
    deadline = time.monotonic() + LOAD_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(url, timeout=LOAD_TIMEOUT_S).read()
            return
        time.sleep(0.2)
    raise RuntimeError(f"{url} did not become ready")
