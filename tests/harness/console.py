"""What the console's tests do to a gateway and to its page."""

import contextlib
import http.client
import json
import re
from pathlib import Path
from typing import Any

from harness.engine import MODEL
from harness.gateway import BINARY, Gateway
from harness.process import HOST, PATIENCE_S, Process, free_port

MARKUP = "<img src=x onerror=alert(1)>/&amp;"
# Targets that no machine misses, so that only the faults which a test injects show.
LENIENT = "slo = { ttft = '10m', tpot = '10m', percentile = 50 }\n"


class Emulator(Process):
    def __init__(self, folder: Path, speed: float, port: int | None = None) -> None:
        self.port = port or free_port()
        self.url = f"http://{HOST}:{self.port}"
        command = [BINARY, "emulate", "--profile", "vllm-4090", "--model", MODEL, "--speed", speed]
        super().__init__([*command, "--listen", f"{HOST}:{self.port}"], folder / f"{self.port}.log")


def begin(
    gateway: Gateway,
    key: str = "none",
    tokens: int = 8,
    model: str = MODEL,
    prompt: str = "Hello",
    **headers: object,
) -> http.client.HTTPConnection:
    """Sends a streamed request, and waits for nothing. `session_id` is sent as `x-session-id`."""
    sent = {f"x-{name.replace('_', '-')}": str(value) for name, value in headers.items()}
    sent |= {"content-type": "application/json", "x-api-key": key}
    body = {"model": model, "stream": True, "max_tokens": tokens}
    body["messages"] = [{"role": "user", "content": prompt}]
    connection = http.client.HTTPConnection(gateway.url.partition("//")[2], timeout=PATIENCE_S)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), sent)
    return connection


def finish(connection: http.client.HTTPConnection) -> int:
    """Reads the reply, and returns its status."""
    with contextlib.closing(connection):
        reply = connection.getresponse()
        reply.read()
        return reply.status


def ask(gateway: Gateway, key: str = "none", tokens: int = 8, **more: Any) -> int:
    return finish(begin(gateway, key, tokens, **more))


def confirm(page: Any, action: str, verb: str, **fields: object) -> None:
    """Presses the button named `action`, fills in its dialog, and confirms."""
    page.locator("main").get_by_role("button", name=action).click()
    for name, value in fields.items():
        page.fill(f"dialog [name={name}]", str(value))
    page.locator("dialog").get_by_role("button", name=verb).click()


def check_legible(page: Any) -> None:
    """No value is missing, nothing overflows, and all text has the contrast that WCAG AA asks."""
    text = page.inner_text("main")
    assert not re.search(r"undefined|NaN|null|\[object|The gateway says", text), text
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    colours = """() => [...document.querySelectorAll('main :is(h1, h2, a, small, .pill, td)')]
        .map((it) => [getComputedStyle(it).color,
            getComputedStyle(it.closest('.card') ?? document.body).backgroundColor])"""
    for pair in {tuple(pair) for pair in page.evaluate(colours)}:
        darker, lighter = sorted(map(luminance, pair))
        assert lighter / darker >= 4.5, pair


def luminance(colour: str) -> float:
    red, green, blue = [(int(it) / 255) ** 2.2 for it in re.findall(r"\d+", colour)[:3]]
    return float(0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05)
