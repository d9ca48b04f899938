"""Commands, servers on loopback, and requests to them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DEPLOY = ROOT / "deploy"
ANY_PORTS = ("--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0")
# What the gateway needs after limits.drain_timeout, to cut requests off and flush the journal.
FLUSH_S = 15
# Only a failing test waits this long.
PATIENCE_S = 60


class CommandError(AssertionError):
    pass


def run(*command: object, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise CommandError(f"exit {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def check_config(path: Path, env: Mapping[str, str] | None = None) -> str:
    return run("tailwise", "check", "--config", path, "--offline", env=env)


def seconds(duration: str) -> int:
    assert re.fullmatch(r"(\d+[hms])+", duration)
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(.)", duration))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(url: str, body: object = None, key: str | None = None) -> tuple[int, str]:
    headers = {"content-type": "application/json"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=PATIENCE_S) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def chat(api: str, model: str = "emulated", key: str | None = None) -> tuple[int, str]:
    messages = [{"role": "user", "content": "Hello"}]
    body = {"model": model, "messages": messages, "stream": True, "max_tokens": 8}
    return fetch(f"{api}/v1/chat/completions", body, key)


@dataclass
class Server:
    process: subprocess.Popen
    log: Path

    def wait_until(self, probe: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if found := probe():
                    return found
            time.sleep(0.1)
        raise AssertionError(f"gave up on {self.process.args}:\n{self.log.read_text()[-4000:]}")

    def logged(self, pattern: str) -> re.Match[str]:
        return self.wait_until(lambda: re.search(pattern, self.log.read_text()))

    def api_and_admin(self) -> tuple[str, ...]:
        return self.logged(r"listening.*?(http://[\d.:]+).*?(http://[\d.:]+).*\n").groups()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(PATIENCE_S)


@contextlib.contextmanager
def start(*command: object, cwd: Path, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    log = cwd / f"{time.monotonic_ns()}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield Server(process, log)
    finally:
        process.kill()
        process.wait()
