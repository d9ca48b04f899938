"""The gateway under test."""

import contextlib
import json
import os
import sqlite3
import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from harness import ROOT
from harness.engine import MODEL, Engine, sdk_client
from harness.process import HOST, PATIENCE_S, SHORT_PATIENCE_S, Process, attempt, wait_for
from harness.web import metric

BINARY = Path(os.environ.get("TAILWISE_BIN", ROOT / "target/debug/tailwise"))


def listen_flags(api_port: int, admin_port: int) -> tuple[str, str]:
    return f"--listen={HOST}:{api_port}", f"--admin-listen={HOST}:{admin_port}"


ANY_PORTS = listen_flags(0, 0)


def tailwise(*arguments: object, cwd: Path) -> subprocess.CompletedProcess[str]:
    return attempt(BINARY, *arguments, cwd=cwd, env=isolated_hub(cwd), timeout_s=PATIENCE_S)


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


def always_translating(folder: Path, engine: Engine) -> list[object]:
    """The flags of a gateway that sends `engine` nothing but chat completions."""
    path = write_config(folder, {engine: MODEL})
    path.write_text(path.read_text().replace("\nurl = ", '\ntranslate = "always"\nurl = '))
    return ["--config", path]


class Gateway(Process):
    def __init__(
        self, folder: Path, *arguments: object, verb: str = "serve", binary: Path = BINARY
    ) -> None:
        self.folder = folder
        self.data = folder / "tailwise-data"
        command = [binary, verb, *arguments, *ANY_PORTS, "--data-dir", self.data]
        super().__init__(command, folder / "gateway.log", isolated_hub(folder) | {"NO_COLOR": 1})

    @cached_property
    def client(self) -> Any:
        return sdk_client(self.url)

    def wait_until_listening(self) -> None:
        self.url, self.admin_url = self.api_and_admin()

    def wait_until_ready(self, backends: int) -> None:
        self.wait_until_listening()
        self.wait_until(lambda: self.metric("tailwise_backend_up") == backends)

    def metric(self, name: str, containing: str = "") -> int:
        """A counter has no series until it counts something."""
        try:
            return metric(self.admin_url, name, containing)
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

        return wait_for(f"{count} records", read, SHORT_PATIENCE_S)

    def report(self, *arguments: str) -> str:
        result = tailwise("report", *arguments, cwd=self.folder)
        result.check_returncode()
        return result.stdout
