#!/usr/bin/env python3
"""Times a tenant's first token for a new prompt, for another tenant's and for its own."""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import ROOT
from harness.bench.tables import print_table, spread
from harness.engine import INSTALLED, MODEL, Engine
from harness.gateway import Gateway
from harness.web import send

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
    body = {"model": MODEL, "messages": messages, "max_tokens": 2, "stream": True}
    started = time.monotonic()
    with send(f"{url}/v1/chat/completions", body, key) as reply:
        took = time.monotonic() - started
        text = reply.read()
    if reply.status != 200:
        sys.exit(f"the gateway answered {reply.status}: {text!r}")
    return took * 1000


def one_round(url: str, rng: random.Random) -> tuple[float, float, float]:
    secret, new = (" ".join(rng.choices(WORDS, k=PROMPT_WORDS)) for _ in range(2))
    first_token_ms(url, "first", secret)
    anothers = first_token_ms(url, "second", secret)
    fresh = first_token_ms(url, "second", new)
    return fresh, anothers, first_token_ms(url, "second", new)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--binary", type=Path, default=ROOT / "target/release/tailwise")
    arguments.add_argument("--rounds", type=int, default=7)
    arguments.add_argument("engines", nargs="*", default=["llamacpp", "ollama"])
    args = arguments.parse_args()
    rng, rows = random.Random(1), []
    for kind in args.engines:
        if not (INSTALLED / kind).is_dir():
            sys.exit(f"no {kind} in {INSTALLED}; tests/real/run installs it")
        with tempfile.TemporaryDirectory() as name, Engine(kind, Path(name)) as engine:
            engine.wait_until_ready()
            for private in ("false", "true"):
                folder = Path(name) / private
                folder.mkdir()
                config = folder / "tailwise.toml"
                config.write_text(CONFIG.format(url=engine.url, private=private))
                with Gateway(folder, "--config", config, binary=args.binary) as gateway:
                    gateway.wait_until_ready(backends=1)
                    rounds = [
                        one_round(gateway.url, rng) for _ in range(WARM_UP_ROUNDS + args.rounds)
                    ]
                times = zip(*rounds[WARM_UP_ROUNDS:], strict=True)
                rows.append([kind, f"`{private}`", *map(spread, times)])
    print_table(["Engine", "`private_cache`", *COLUMNS], rows)


if __name__ == "__main__":
    main()
