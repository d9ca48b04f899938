"""Text of a chosen kind and an exact length in tokens."""

import base64
import random

from harness.corpus import passages
from harness.engine import Engine
from harness.requests import filler

KINDS = ("prose", "dutch", "code", "digits", "non-latin", "base64", "rules")


def source(kind: str) -> str:
    match kind:
        case "words":
            return filler(800)
        case "base64":
            return base64.b64encode(random.Random(0).randbytes(900)).decode()
        case "rules":
            # Few tokens for its size, so an estimate from bytes is far too high.
            return f"{'-' * 64} information {'=' * 64} understanding\n" * 100
        case _:
            return "\n\n".join(passages(kind)) + "\n\n"


class Texts:
    """Texts of one kind start alike, so an engine's cache spares most of their prefill."""

    def __init__(self, llamacpp: Engine) -> None:
        self.client = llamacpp.client
        self.ids = {
            kind: self.post("tokenize", content=source(kind))["tokens"]
            for kind in ("words", *KINDS)
        }

    def post(self, route: str, **body: object) -> dict:
        return self.client.post(f"../{route}", body=body, cast_to=object)

    def cut(self, kind: str, tokens: int, start: int = 0) -> str:
        ids = self.ids[kind]
        wanted = [ids[index % len(ids)] for index in range(start, start + tokens)]
        # A cut may fall inside a character.
        return self.post("detokenize", tokens=wanted)["content"].strip("\ufffd")
