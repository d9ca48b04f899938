"""Small requests whose replies have a known length."""

from dataclasses import dataclass
from typing import Any

from openai import OpenAI

from harness.engine import MODEL

# Decoded greedily, this goes on for hundreds of tokens, so a reply ends at its limit.
STORY = "Write a very long story about a lighthouse keeper, in ten chapters."
OPENING = "Once upon a time, in a village by the sea, there"


@dataclass
class Reply:
    backend: str | None
    models: set[str]
    text: str
    finish_reason: str | None
    usage: Any


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def filler(tokens: int) -> str:
    """Each word is one of SmolLM2's tokens."""
    words = ["the", "old", "man", "saw", "a", "red", "boat", "and"]
    return " ".join(words[index % len(words)] for index in range(tokens))


def chat(client: OpenAI, messages: Any = None, **options: Any) -> Reply:
    return generate(client.chat.completions, messages=messages or user(STORY), **options)


def complete(client: OpenAI, prompt: Any = OPENING, **options: Any) -> Reply:
    return generate(client.completions, prompt=prompt, **options)


def generate(endpoint: Any, **options: Any) -> Reply:
    limit = {} if "max_completion_tokens" in options else {"max_tokens": 4}
    raw = endpoint.with_raw_response.create(**{"model": MODEL, "temperature": 0} | limit | options)
    parts = list(raw.parse()) if options.get("stream") else [raw.parse()]
    choices = [choice for part in parts for choice in part.choices]
    return Reply(
        backend=raw.headers.get("x-tailwise-backend"),
        models={part.model for part in parts},
        text="".join(text_of(choice) for choice in choices),
        finish_reason=choices[-1].finish_reason,
        usage=parts[-1].usage,
    )


def text_of(choice: Any) -> str:
    message = getattr(choice, "delta", None) or getattr(choice, "message", None)
    return (message.content if message else choice.text) or ""


def begin_long_stream(client: OpenAI, max_tokens: int, **options: Any) -> Any:
    """Returns a stream that has delivered its first three chunks."""
    messages: Any = user(STORY)
    stream = client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=max_tokens, stream=True, **options
    )
    for _ in range(3):
        next(stream)
    return stream
