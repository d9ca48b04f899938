"""A real engine that serves SmolLM2."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from harness import CACHE, ROOT
from harness.process import HOST, PATIENCE_S, Process, free_port
from harness.web import metric, page

INSTALLED = Path(os.environ.get("TAILWISE_ENGINES", CACHE / "tailwise-engines"))
SMOLLM2 = INSTALLED / "models/SmolLM2-135M-Instruct"
MODEL_4_BIT = INSTALLED / "models/smollm2-135m-q4_0.gguf"
GPT2 = INSTALLED / "models/gpt2"
MODEL = "smollm2"
CONTEXT = 2048


def sdk_client(url: str) -> Any:
    """Without retries, which would hide a failure."""
    # Only tests/real installs it.
    from openai import OpenAI

    return OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE_S)


class Engine(Process):
    def __init__(self, kind: str, folder: Path, *arguments: str, **settings: object) -> None:
        """`settings` are the variables that start.sh reads."""
        port = free_port()
        self.kind = kind
        self.url = f"http://{HOST}:{port}"
        super().__init__(
            [ROOT / "tests/real/engines/start.sh", INSTALLED, kind, port, *arguments],
            folder / f"{kind}-{port}.log",
            {"CTX": CONTEXT, "SLOTS": 2, "ALIAS": MODEL} | settings,
        )

    @cached_property
    def client(self) -> Any:
        return sdk_client(self.url)

    def wait_until_ready(self) -> None:
        self.wait_until(lambda: self.get("/v1/models")["data"])

    def get(self, path: str) -> Any:
        return json.loads(page(self.url + path))

    def metric(self, name: str) -> int:
        return metric(self.url, name)
