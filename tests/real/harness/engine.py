"""A real engine that serves SmolLM2."""

import json
import os
from pathlib import Path
from typing import Any

from openai import OpenAI

from harness.process import PATIENCE_S, Process, fetch, free_port, metric

INSTALLED = Path(os.environ["TAILWISE_ENGINES"])
SMOLLM2 = INSTALLED / "models/SmolLM2-135M-Instruct"
GPT2 = INSTALLED / "models/gpt2"
MODEL = "smollm2"
CONTEXT = 2048


def sdk_client(url: str) -> OpenAI:
    """Without retries, which would hide a failure."""
    return OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE_S)


class Engine(Process):
    def __init__(self, kind: str, folder: Path, *arguments: str, **settings: object) -> None:
        """`settings` are the variables that start.sh reads."""
        port = free_port()
        self.kind = kind
        self.url = f"http://127.0.0.1:{port}"
        self.client = sdk_client(self.url)
        start = Path(__file__).parent.parent / "engines/start.sh"
        super().__init__(
            [start, INSTALLED, kind, port, *arguments],
            folder / f"{kind}-{port}.log",
            {"CTX": CONTEXT, "SLOTS": 2, "ALIAS": MODEL} | settings,
        )

    def wait_until_ready(self) -> None:
        self.wait_until(f"{self.kind} to list its model", lambda: self.get("/v1/models")["data"])

    def get(self, path: str) -> Any:
        return json.loads(fetch(self.url + path))

    def metric(self, name: str) -> int:
        return metric(fetch(f"{self.url}/metrics"), name)
