"""Sends a case, and reads whether it was served."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.differential.case import Case
from harness.process import PATIENCE_S

# LMDeploy requires the version on Messages.
HEADERS = {"content-type": "application/json", "anthropic-version": "2023-06-01"}


@dataclass
class Answer:
    status: int
    error: str | None = None
    prompt_tokens: int | None = None

    @property
    def served(self) -> bool:
        return self.error is None

    def __str__(self) -> str:
        return f"{self.status} {(self.error or f'with {self.prompt_tokens} prompt tokens')[:400]}"


def send(url: str, case: Case) -> Answer:
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE_S)
    with contextlib.closing(connection):
        connection.request("POST", case.path, case.encode(), HEADERS | case.headers)
        with connection.getresponse() as reply:
            try:
                return read(reply, case.hang_up)
            except http.client.IncompleteRead:
                return Answer(reply.status, "the connection broke")


def read(reply: http.client.HTTPResponse, hang_up: bool) -> Answer:
    if reply.status != 200:
        return Answer(reply.status, reply.read().decode(errors="replace"))
    if "event-stream" in reply.headers.get("content-type", ""):
        return read_stream(reply, hang_up)
    text = reply.read().decode(errors="replace")
    # An engine that gives up may send 200 and nothing else.
    body = json.loads(text) if text.strip() else None
    if not body or is_error(body):
        return Answer(200, text or "an empty body")
    return Answer(200, prompt_tokens=prompt_tokens(body))


def read_stream(reply: http.client.HTTPResponse, hang_up: bool) -> Answer:
    ended = False
    for name, data in events(reply):
        if name == "error" or is_error(data):
            return Answer(200, json.dumps(data))
        if hang_up and has_text(data):
            return Answer(200)
        ended = ended or is_end(data)
    return Answer(200, None if ended else "the stream stopped before its end")


def events(reply: http.client.HTTPResponse) -> Iterator[tuple[str, Any]]:
    name = ""
    for line in reply:
        key, _, value = (part.strip() for part in line.decode(errors="replace").partition(":"))
        if key == "event":
            name = value
        elif key == "data" and value != "[DONE]":
            yield name, json.loads(value)
            name = ""


def choices(data: Any) -> list[Any]:
    return data.get("choices") or []


def is_error(data: Any) -> bool:
    return isinstance(data, dict) and (
        bool(data.get("error"))
        or data.get("object") == "error"
        or data.get("type") in ("error", "response.failed")
        or any(choice.get("finish_reason") == "error" for choice in choices(data))
    )


def has_text(data: Any) -> bool:
    return data.get("type") in ("content_block_delta", "response.output_text.delta") or any(
        choice.get("text") or (choice.get("delta") or {}).get("content") for choice in choices(data)
    )


def is_end(data: Any) -> bool:
    return data.get("type") in ("message_stop", "response.completed", "response.incomplete") or any(
        choice.get("finish_reason") for choice in choices(data)
    )


def prompt_tokens(body: Any) -> int | None:
    usage = body.get("usage") if isinstance(body, dict) else None
    if not usage:
        return None
    # Messages counts cached tokens apart.
    parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return usage.get("prompt_tokens") or sum(usage.get(part) or 0 for part in parts)
