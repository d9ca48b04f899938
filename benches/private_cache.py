#!/usr/bin/env python3
"""Times a tenant's first token for a new prompt, for another tenant's and for its own."""

import json
import random
import tempfile
import time
import urllib.request
from pathlib import Path

from rig.tables import print_table, spread
from rig.tailwise import engine, gateway, parser

WORDS = ["the", "old", "man", "saw", "a", "red", "boat", "and", "sea", "dog", "ran", "far"]
PROMPT_WORDS = 200
WARM_UP_ROUNDS = 2
COLUMNS = ("A new prompt, ms", "Another tenant's, ms", "Its own again, ms")
CONFIG = """
backends.engine.url = "{url}"
tenants.first = {{ keys = ["first"], private_cache = {private} }}
tenants.second = {{ keys = ["second"], private_cache = {private} }}
"""


def first_token_ms(url: str, key: str, prompt: str) -> float:
    """The gateway sends a stream's headers with its first token."""
    messages = [{"role": "user", "content": prompt}]
    body = {"model": "smollm2", "messages": messages, "max_tokens": 2, "stream": True}
    headers = {"authorization": f"Bearer {key}"}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    started = time.monotonic()
    with urllib.request.urlopen(request) as reply:
        took = time.monotonic() - started
        reply.read()
    return took * 1000


def one_round(url: str, rng: random.Random) -> tuple[float, float, float]:
    secret, new = (" ".join(rng.choices(WORDS, k=PROMPT_WORDS)) for _ in range(2))
    first_token_ms(url, "first", secret)
    anothers = first_token_ms(url, "second", secret)
    fresh = first_token_ms(url, "second", new)
    return fresh, anothers, first_token_ms(url, "second", new)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=7)
    arguments.add_argument("engines", nargs="*", default=["llamacpp", "ollama"])
    args = arguments.parse_args()
    rng, rows = random.Random(1), []
    for kind in args.engines:
        with tempfile.TemporaryDirectory() as name, engine(kind, Path(name) / "log") as backend:
            for private in ("false", "true"):
                config = Path(name) / f"{private}.toml"
                config.write_text(CONFIG.format(url=backend, private=private))
                with gateway(args.binary, Path(name) / private, "--config", config) as url:
                    rounds = [one_round(url, rng) for _ in range(WARM_UP_ROUNDS + args.rounds)]
                times = zip(*rounds[WARM_UP_ROUNDS:], strict=True)
                rows.append([kind, f"`{private}`", *map(spread, times)])
    print_table(["Engine", "`private_cache`", *COLUMNS], rows)


if __name__ == "__main__":
    main()
