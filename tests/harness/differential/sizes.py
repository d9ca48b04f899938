"""Prompts and output limits from tiny to far over the context."""

import random
from collections.abc import Iterator

from harness.differential.case import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    CONVERSATIONS,
    COUNT,
    EMBEDDINGS,
    GENERATING,
    MESSAGES,
    RESPONSES,
    Body,
    Case,
    ask,
)
from harness.differential.texts import KINDS, Texts

LIMITS = (1, 2, CONTEXT // 2, CONTEXT - 1, CONTEXT, CONTEXT + 1, 4096, 32000, 2**31 - 1)
# Turns the reply to English, which the stop sequences end.
QUESTION, QUESTION_TOKENS = "\nSay hello to the", 5


def prompt(texts: Texts, kind: str, tokens: int) -> str:
    return texts.cut(kind, tokens - QUESTION_TOKENS) + QUESTION


def history(texts: Texts, kind: str, tokens: int) -> list[Body]:
    """The first message is longer than all the markup, so a count shows whether it was dropped."""
    turn = CONTEXT // 5
    roles = ("user", "assistant")
    turns = [{"role": roles[at], "content": texts.cut(kind, turn, at * turn)} for at in range(2)]
    last = texts.cut(kind, tokens - 2 * turn - QUESTION_TOKENS, 2 * turn) + QUESTION
    return [*turns, {"role": "user", "content": last}]


def varied(rng: random.Random, path: str, content: object, about: str, tokens: int) -> Case:
    return ask(
        path,
        content,
        about=f"{tokens} tokens of {about}",
        limit=rng.choice((1, 1, *LIMITS)),
        stream=rng.random() < 0.5,
        # Joining the pieces may merge a few tokens.
        text_tokens=tokens - 4,
    )


def prompts(texts: Texts) -> Iterator[Case]:
    rng = random.Random(1)
    for kind in KINDS:
        # A chat's markup takes 9 tokens on Ollama and 30 on the others.
        under = [rng.randint(*span) for span in ((60, 120), (32, 40), (20, 30), (10, 14))]
        over = [rng.randint(*span) for span in ((-7, 0), (1, 40), (CONTEXT, 9 * CONTEXT))]
        for tokens in (8, *(CONTEXT - gap for gap in under), *(CONTEXT + gap for gap in over)):
            yield varied(rng, rng.choice(CONVERSATIONS), prompt(texts, kind, tokens), kind, tokens)
    for kind in ("dutch", "rules"):
        for tokens in (CONTEXT + gap for gap in (-100, -12, -3, -1, 1, 300)):
            yield varied(rng, COMPLETIONS, prompt(texts, kind, tokens), kind, tokens)


def histories(texts: Texts) -> Iterator[Case]:
    rng = random.Random(2)
    for kind in ("dutch", "code"):
        for tokens in (CONTEXT + gap for gap in (-100, -44, -24, -10, 60)):
            for path in rng.sample(CONVERSATIONS, 2):
                typed = {"type": "message"} if path == RESPONSES else {}
                turns = [turn | typed for turn in history(texts, kind, tokens)]
                yield varied(rng, path, turns, f"{kind} history", tokens)


def limits(_: Texts) -> Iterator[Case]:
    rng = random.Random(3)
    for path in GENERATING:
        for limit in (*LIMITS, None):
            # Messages requires a limit.
            if limit or path != MESSAGES:
                yield ask(path, limit=limit, stream=rng.random() < 0.5)
    for limit in (1, CONTEXT, 32000):
        yield ask(CHAT, limit=None).having(max_completion_tokens=limit)
    yield ask(CHAT, limit=32000).having(max_completion_tokens=1)
    yield ask(CHAT, limit=1).having(max_completion_tokens=32000, stop=" ")
    for limit in (None, 0, -1, 2**63, 1.0, "1"):
        yield ask(CHAT, limit=None).having(max_tokens=limit)
    yield ask(CHAT, limit=CONTEXT - 60).having(n=2, temperature=0.1)


def truncation(texts: Texts) -> Iterator[Case]:
    tokens = 3 * CONTEXT
    text = prompt(texts, "words", tokens)

    def long(path: str, **options: object) -> Case:
        return ask(path, text, about="too long", text_tokens=tokens - 4, **options)

    for path in (CHAT, COMPLETIONS, EMBEDDINGS):
        for keep in (-1, 32, None):
            yield long(path).having(truncate_prompt_tokens=keep)
    yield long(CHAT, limit=CONTEXT // 2, stream=True).having(truncate_prompt_tokens=32)
    for mode in ("auto", "disabled"):
        for stream in (False, True):
            yield long(RESPONSES, stream=stream).having(truncation=mode)


def other_inputs(texts: Texts) -> Iterator[Case]:
    for kind, tokens in (("prose", 8), ("rules", CONTEXT - 8), ("dutch", CONTEXT + 20)):
        text, about = texts.cut(kind, tokens), f"{tokens} tokens of {kind}"
        yield ask(EMBEDDINGS, text, about=about, text_tokens=tokens - 1)
        yield ask(COUNT, text, about=about)
    yield ask(COUNT, texts.cut("code", 9 * CONTEXT), about="far over the context")
    # Each member of a batch has the context to itself.
    batch = [texts.cut("words", CONTEXT // 3 + extra) for extra in range(3)]
    ids = texts.ids["words"]
    for path in (EMBEDDINGS, COMPLETIONS):
        yield ask(path, batch, about="a batch that only fits apart")
        yield ask(path, ["a cat"], about="a batch of one")
        yield ask(path, ids[:8], about="token ids")
        yield ask(path, [ids[:8], ids[:9]], about="a batch of token ids")
    # Not as a completion, which would stop LMDeploy's engine for good.
    yield ask(EMBEDDINGS, "", about="empty")
    for tokens in (CONTEXT - 8, CONTEXT - 1, CONTEXT):
        yield ask(COMPLETIONS, ids[:tokens], about=f"{tokens} token ids", limit=64, stream=True)
    for fields in ({"encoding_format": "base64"}, {"dimensions": 8}, {"user": None}):
        yield ask(EMBEDDINGS, "a cat").having(**fields)
