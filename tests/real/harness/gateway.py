"""The gateway under test."""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.engine import MODEL, Engine, sdk_client
from harness.process import PATIENCE_S, Process, fetch, metric, wait_for

BINARY = Path(os.environ["TAILWISE_BIN"])


def tailwise(*arguments: object, cwd: Path) -> subprocess.CompletedProcess[str]:
    command = [str(part) for part in (BINARY, *arguments)]
    env = os.environ | isolated_hub(cwd)
    return subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=PATIENCE_S
    )


def isolated_hub(folder: Path) -> dict[str, str]:
    """Hides the tokenizers that this machine happens to have."""
    return {"HF_HUB_CACHE": str(folder / "no-hub-cache")}


def write_config(
    folder: Path, names: Mapping[Engine, str], public_name: str = MODEL, **model_keys: object
) -> Path:
    """One model over engines that know it by `names`. Each backend is named for its engine."""
    lines = [f'[backends.{engine.kind}]\nurl = "{engine.url}"' for engine in names]
    lines.append(f'[models."{public_name}"]')
    lines += [f'backends.{engine.kind} = "{name}"' for engine, name in names.items()]
    lines += [f"{key} = {json.dumps(str(value))}" for key, value in model_keys.items()]
    # The defaults suit GPUs; here one request can take a minute.
    lines.append(f'[limits]\nqueue_timeout = "{PATIENCE_S}s"')
    path = folder / "tailwise.toml"
    path.write_text("\n".join(lines))
    return path


class Gateway(Process):
    def __init__(self, folder: Path, *arguments: object, verb: str = "serve") -> None:
        self.folder = folder
        self.data = folder / "tailwise-data"
        ports = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
        command = [BINARY, verb, *arguments, *ports, "--data-dir", self.data]
        super().__init__(command, folder / "gateway.log", isolated_hub(folder) | {"NO_COLOR": 1})

    def wait_until_listening(self) -> None:
        listening = re.compile(r"api=(\S+) admin=(\S+)")
        found = self.wait_until("the gateway to listen", lambda: listening.search(self.log()))
        self.url, self.admin_url = found.groups()
        self.client = sdk_client(self.url)

    def wait_until_ready(self, backends: int) -> None:
        self.wait_until_listening()
        self.wait_until("every backend", lambda: self.metric("tailwise_backend_up") == backends)

    def metric(self, name: str, containing: str = "") -> int:
        """A counter has no series until it counts something."""
        try:
            return metric(fetch(f"{self.admin_url}/metrics"), name, containing)
        except KeyError:
            return 0

    def records(self, count: int) -> list[dict[str, Any]]:
        """The journal's rows in order of arrival, once it has `count`."""

        def read() -> list[dict[str, Any]] | None:
            uri = f"{(self.data / 'journal.db').as_uri()}?mode=ro"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as journal:
                journal.row_factory = sqlite3.Row
                rows = journal.execute("SELECT * FROM requests ORDER BY arrived_at_us").fetchall()
            return [dict(row) for row in rows] if len(rows) >= count else None

        return wait_for(f"{count} records", read, patience_s=60)

    def report(self, *arguments: str) -> str:
        result = tailwise("report", *arguments, cwd=self.folder)
        result.check_returncode()
        return result.stdout
