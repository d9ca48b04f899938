"""What the tests of deploy/ share. They find the binary on PATH."""

import re
from pathlib import Path

from harness import ROOT
from harness.process import Env, run
from harness.web import fetch

DEPLOY = ROOT / "deploy"
# What the gateway needs after limits.drain_timeout, to cut requests off and flush the journal.
FLUSH_S = 15


def check_config(path: Path, env: Env = None) -> str:
    return run("tailwise", "check", "--config", path, "--offline", env=env)


def seconds(duration: str) -> int:
    assert re.fullmatch(r"(\d+[hms])+", duration)
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(.)", duration))


def chat(api: str, model: str = "emulated", key: str | None = None) -> tuple[int, str]:
    messages = [{"role": "user", "content": "Hello"}]
    body = {"model": model, "messages": messages, "stream": True, "max_tokens": 8}
    return fetch(f"{api}/v1/chat/completions", body, key)
