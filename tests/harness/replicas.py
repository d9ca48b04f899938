"""A Redis, and plain HTTP calls to the gateways that share it."""

import http.client
from dataclasses import dataclass
from pathlib import Path

from harness.engine import INSTALLED
from harness.gateway import Gateway
from harness.process import HOST, Process, free_port, is_listening
from harness.web import fetch, send

SERVERS = {"redis": "redis-server", "valkey": INSTALLED / "valkey/bin/valkey-server"}


class Redis(Process):
    def __init__(
        self,
        folder: Path,
        *arguments: object,
        port: int = 0,
        tls: bool = False,
        kind: str = "redis",
    ) -> None:
        self.port = port or free_port()
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        command = [SERVERS[kind], "--bind", HOST, "--save", "", "--dir", folder]
        super().__init__([*command, *ports, *arguments], folder / "redis.log")
        self.wait_until(lambda: is_listening(self.port))


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str


def begin(gateway: Gateway, text: str = "Hi", **more: object) -> http.client.HTTPResponse:
    messages = [{"role": "user", "content": text}]
    body = {"model": "m", "messages": messages, "stream": True} | more
    return send(f"{gateway.url}/v1/chat/completions", body, "key")


def call(gateway: Gateway, text: str = "Hi", **more: object) -> Reply:
    """The reply, read to its end."""
    stream = begin(gateway, text, **more)
    reply = Reply(stream.status, stream.headers, stream.read().decode())
    assert reply.status != 200 or reply.text.endswith("[DONE]\n\n"), reply.text
    return reply


def reload(gateway: Gateway, old: str, new: str) -> None:
    config = gateway.folder / "tailwise.toml"
    config.write_text(config.read_text().replace(old, new))
    generated = gateway.data / "admin.token"
    token = generated.read_text().strip() if generated.exists() else "none"
    assert fetch(f"{gateway.admin_url}/api/reload", {}, token)[0] == 200
