"""Varied chats, from the passages in corpus/."""

import random
from collections.abc import Iterator
from typing import Any

from harness import ROOT

Chat = dict[str, Any]

KINDS = ("prose", "code", "digits", "non-latin")
SYSTEM_PROMPTS = (
    "Answer briefly.",
    "You are a careful assistant. If you are not sure of something, say so.",
)
TOOLS = (("get_weather", "city"), ("search_orders", "customer_name"), ("read_file", "path"))


def passages(kind: str) -> list[str]:
    path = ROOT / "tests/real/corpus" / f"{kind}.txt"
    return path.read_text(encoding="utf-8").strip().split("\n\n")


def tool(name: str, argument: str) -> Chat:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    description = f"Call this to {name.replace('_', ' ')}."
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def chats(count: int, *, unseen: bool, tools: bool, seed: int = 0) -> Iterator[tuple[str, Chat]]:
    """Yields each chat after its kind of text. `unseen` chats share no passage with the others."""
    rng = random.Random(2 * seed + unseen)
    texts = {}
    for kind in KINDS:
        every = passages(kind)
        half = len(every) // 2
        texts[kind] = every[half:] if unseen else every[:half]
    for index in range(count):
        kind = KINDS[index % len(KINDS)]
        messages = []
        if rng.random() < 0.5:
            messages.append({"role": "system", "content": rng.choice(SYSTEM_PROMPTS)})
        for _ in range(rng.choice([0, 0, 1])):
            messages.append({"role": "user", "content": rng.choice(texts[kind])})
            messages.append({"role": "assistant", "content": rng.choice(texts["prose"])})
        question = "\n\n".join(rng.sample(texts[kind], rng.choice([1, 2])))
        messages.append({"role": "user", "content": question})
        chat: Chat = {"messages": messages}
        offered = rng.sample(TOOLS, rng.choice([0, 0, 0, 0, 1, 2]))
        if tools and offered:
            chat["tools"] = [tool(*each) for each in offered]
        yield kind, chat
