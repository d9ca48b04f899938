"""A relay in front of an engine, which passes a stream's events only when it is told to."""

import contextlib
import re
import socket
import threading
from collections.abc import Callable
from typing import Self
from urllib.parse import urlsplit

from harness.engine import Engine

EVENT = b"data: {"


def in_background(work: Callable[..., None], *arguments: object) -> None:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work(*arguments)

    threading.Thread(target=until_closed, daemon=True).start()


class Turnstile:
    def __init__(self, engine: Engine) -> None:
        self.engine_port = urlsplit(engine.url).port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.kind = engine.kind
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.passes = threading.Semaphore(0)
        in_background(self.accept)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.admit(1000)

    def admit(self, events: int) -> None:
        self.passes.release(events)

    def accept(self) -> None:
        while True:
            in_background(self.relay, self.listener.accept()[0])

    def relay(self, gateway: socket.socket) -> None:
        with gateway, socket.create_connection(("127.0.0.1", self.engine_port)) as engine:
            in_background(self.copy, gateway, engine)
            self.copy(engine, gateway)

    def copy(self, source: socket.socket, sink: socket.socket) -> None:
        while received := source.recv(65536):
            for piece in re.split(b"(?=%s)" % re.escape(EVENT), received):
                if piece.startswith(EVENT):
                    self.passes.acquire()
                sink.sendall(piece)
        sink.shutdown(socket.SHUT_WR)
