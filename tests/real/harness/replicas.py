"""A Redis, and plain HTTP calls to the gateways that share it."""

import http.client
import json
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from harness.engine import INSTALLED
from harness.gateway import Gateway
from harness.process import Process, free_port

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
        command = [SERVERS[kind], "--bind", "127.0.0.1", "--save", "", "--dir", folder]
        super().__init__([*command, *ports, *arguments], folder / "redis.log", {})
        self.wait_until("Redis", lambda: socket.create_connection(("127.0.0.1", self.port)))


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str


def post(url: str, path: str, body: object, key: str = "key") -> http.client.HTTPResponse:
    """Returns once the reply's headers have come."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    connection.request("POST", path, json.dumps(body), {"authorization": f"Bearer {key}"})
    return connection.getresponse()


def begin(gateway: Gateway, text: str = "Hi", **more: object) -> http.client.HTTPResponse:
    messages = [{"role": "user", "content": text}]
    body = {"model": "m", "messages": messages, "stream": True} | more
    return post(gateway.url, "/v1/chat/completions", body)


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
    assert post(gateway.admin_url, "/api/reload", {}, token).status == 200
