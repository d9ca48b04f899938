"""Single requests, for what the load generator does not send."""

import contextlib
import http.client
import json

from rig.load import Server
from rig.processes import HOST

TIMEOUT_S = 60


def call(port: int, path: str, body: bytes | None = None, **headers: str) -> bytes:
    """Raises ConnectionError unless the status is 200."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    with contextlib.closing(http.client.HTTPConnection(HOST, port, TIMEOUT_S)) as connection:
        connection.request("POST" if body else "GET", path, body, named)
        reply = connection.getresponse()
        page = reply.read()
    if reply.status != 200:
        raise ConnectionError(f"{path} answered {reply.status}: {page[:300]!r}")
    return page


def chat_body(
    turns: list[str], chunks: int = 1, chunk_tokens: int = 1, stream: bool = False
) -> bytes:
    """The last turn is the user's, and ends in the script of benches/load/src/script.rs."""
    roles = ("assistant", "user") if len(turns) % 2 == 0 else ("user", "assistant")
    messages = [{"role": roles[nth % 2], "content": text} for nth, text in enumerate(turns)]
    prompt_tokens = sum(map(len, turns)) * 2 // 9
    messages[-1]["content"] += f" [script {prompt_tokens} {chunks} {chunk_tokens} 0]"
    body = {"model": "stub", "stream": stream, "messages": messages}
    return json.dumps(body, separators=(",", ":")).encode()


def chat(server: Server, body: bytes, tokens: int = 1, **headers: str) -> None:
    """Raises unless the reply has so many tokens."""
    headers |= {"authorization": "Bearer key-0", "content_type": "application/json"}
    reply = call(server.port, "/v1/chat/completions", body, **headers)
    if reply.count(b" word") != tokens:
        raise RuntimeError(f"a bad reply, ending {reply[-300:]!r}")


def metrics(gateway: Server) -> dict[str, float]:
    """By series, with its labels."""
    lines = call(gateway.admin_port, "/metrics").decode().splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
    return {series: float(value) for series, value in pairs}


def split(text: str, parts: int) -> list[str]:
    size = len(text) // parts
    return [text[nth * size : (nth + 1) * size] for nth in range(parts)]
