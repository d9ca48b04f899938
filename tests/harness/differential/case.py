"""One request, in the shape of any route."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Self

from harness.engine import MODEL

# Small, so that a prompt which fills it takes a second or two. llama.cpp has none smaller.
CONTEXT = 256

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
EMBEDDINGS, COUNT = "/v1/embeddings", "/v1/messages/count_tokens"
CONVERSATIONS = (CHAT, MESSAGES, RESPONSES)
GENERATING = (*CONVERSATIONS, COMPLETIONS)

# Any English reply soon has one of these, however high its limit.
STOPS = [" ", "\n", "e", "!"]
SHORT_REPLY = 2

Body = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: Body
    # Tokens that Ollama must read if it leaves none of the text out.
    text_tokens: int = 0
    hang_up: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    spelling: bytes | None = None

    def encode(self) -> bytes:
        return self.spelling or json.dumps(self.body, ensure_ascii=False).encode()

    def having(self, **fields: object) -> Self:
        name = f"{self.name} {json.dumps(fields)[:100]}"
        return replace(self, name=name, body=self.body | fields)

    def with_lowest_limit(self) -> Self:
        keys = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        limits = {key: self.body[key] for key in keys if isinstance(self.body.get(key), int)}
        return self.having(**{key: 1 for key, limit in limits.items() if 1 < limit < 2**31})

    def asks_for_truncation(self) -> bool:
        return self.body.get("truncation") == "auto" or bool(
            self.body.get("truncate_prompt_tokens")
        )


def limit_key(path: str) -> str:
    return "max_output_tokens" if path.startswith(RESPONSES) else "max_tokens"


def ask(
    path: str,
    prompt: Any = "Say hello.",
    *,
    about: str = "",
    limit: int | None = 1,
    stream: bool = False,
    text_tokens: int = 0,
) -> Case:
    """`prompt` is a user's text, or what the route takes. A long reply is cut short."""
    key = {COMPLETIONS: "prompt", RESPONSES: "input", EMBEDDINGS: "input"}.get(path, "messages")
    if key == "messages" and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    body: Body = {"model": MODEL, key: prompt}
    if path not in GENERATING:
        return Case(f"{path} {about}", path, body, text_tokens)

    long = limit is None or limit > SHORT_REPLY
    # Responses has no stop sequences, so only hanging up ends a long one.
    stream = stream or (long and path == RESPONSES)
    body |= {"temperature": 0, "stream": stream}
    if limit is not None:
        body[limit_key(path)] = limit
    if long and not stream:
        body["stop_sequences" if path == MESSAGES else "stop"] = STOPS
    name = f"{path} {about} limit={limit} {'streamed' if stream else 'whole'}"
    return Case(name, path, body, text_tokens, hang_up=long and stream)
