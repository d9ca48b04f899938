#!/usr/bin/env python3
"""Compares `slo` with `least-requests` on two real llama.cpp servers of unequal speed."""

import argparse
import contextlib
import json
import random
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig.tailwise import ROOT, engine, figures, gateway, parser

WORDS = (ROOT / "tests/real/corpus/prose.txt").read_text().split()
# Taking a prompt in one token at a time makes prefill several times slower.
ENGINE_FLAGS = {"fast": [], "slow": ["--ubatch-size", "1"]}
PROMPT_WORDS = (10, 200)
OUTPUT_TOKENS = 8
WARM_UP_REQUESTS = 20
TIMEOUT_S = 120


def ask(url: str, prompt: str) -> None:
    message = {"role": "user", "content": prompt}
    body = {"model": "smollm2", "messages": [message], "max_tokens": OUTPUT_TOKENS, "stream": True}
    # The journal has the outcome, whatever it is.
    with contextlib.suppress(OSError):
        urllib.request.urlopen(
            f"{url}/v1/chat/completions", json.dumps(body).encode(), TIMEOUT_S
        ).read()


def send(url: str, rng: random.Random, count: int, rate: float) -> None:
    """Poisson arrivals, whether or not earlier requests have ended."""
    with ThreadPoolExecutor(count) as clients:
        for _ in range(count):
            time.sleep(rng.expovariate(rate))
            clients.submit(ask, url, " ".join(rng.choices(WORDS, k=rng.randint(*PROMPT_WORDS))))


def measure(args: argparse.Namespace, policy: str, folder: Path) -> str:
    """Starts everything afresh, so that neither policy finds the other's prompts cached."""
    config = ""
    with contextlib.ExitStack() as running:
        for name, flags in ENGINE_FLAGS.items():
            url = running.enter_context(engine("llamacpp", folder / f"{name}.log", *flags))
            config += f'backends.{name}.url = "{url}"\n'
        (folder / "config.toml").write_text(config)
        serve = ["--config", folder / "config.toml", "--policy", policy, "--slo", args.slo]
        url = running.enter_context(gateway(args.binary, folder, *serve))
        rng = random.Random(args.seed)
        send(url, rng, WARM_UP_REQUESTS, args.rate)
        time.sleep(1)
        warmed_up = time.monotonic()
        send(url, rng, args.requests, args.rate)
    since = f"{time.monotonic() - warmed_up + 0.5}s"
    report = figures(args.binary, "report", "--data-dir", folder, "--by=backend", "--since", since)
    total = report["total"]
    shares = ", ".join(f"{row['backend']} {row['requests']}" for row in report["groups"])
    ttft = " | ".join(f"{total['ttft_ms'][rank]:.0f}" for rank in ("p50", "p99"))
    return f"| `{policy}` | {total['slo_attainment']:.0%} | {ttft} | {shares} |"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--slo", default="ttft=3s,tpot=300ms")
    arguments.add_argument("--rate", type=float, default=0.7, help="requests a second")
    arguments.add_argument("--requests", type=int, default=100)
    arguments.add_argument("--seed", type=int, default=0)
    args = arguments.parse_args()
    print("| Policy | Attainment | TTFT p50, ms | TTFT p99, ms | Requests |")
    print("|---|---|---|---|---|")
    for policy in ("least-requests", "slo"):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(args, policy, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
