"""The official OpenAI SDK for Node."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.engine import INSTALLED, MODEL


def call(url: str, method: str, **request: Any) -> Iterator[Any]:
    """Yields what node.cjs prints, as it comes."""
    script = Path(__file__).with_suffix(".cjs")
    body = json.dumps({"model": MODEL} | request)
    command = [str(part) for part in (INSTALLED / "node/bin/node", script, url, method, body)]
    env = os.environ | {"NODE_PATH": str(INSTALLED / "node-sdk/node_modules")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as node:
        assert node.stdout
        yield from map(json.loads, node.stdout)
    assert node.returncode == 0
