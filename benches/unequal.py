#!/usr/bin/env python3
"""Compares `slo` with `least-requests` on two real llama.cpp servers of unequal speed."""

import argparse
import contextlib
import json
import os
import random
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig.processes import HOST, free_port, serving

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
ENGINES = Path(os.environ.get("TAILWISE_ENGINES", CACHE / "tailwise-engines"))
WORDS = (ROOT / "tests/real/corpus/prose.txt").read_text().split()
# Taking a prompt in one token at a time makes prefill several times slower.
ENGINE_FLAGS = {"fast": [], "slow": ["--ubatch-size", "1"]}
PROMPT_WORDS = (10, 200)
OUTPUT_TOKENS = 8
WARM_UP_REQUESTS = 20
TIMEOUT_S = 120


def ask(port: int, prompt: str) -> None:
    message = {"role": "user", "content": prompt}
    body = {"model": "smollm2", "messages": [message], "max_tokens": OUTPUT_TOKENS, "stream": True}
    url = f"http://{HOST}:{port}/v1/chat/completions"
    # The journal has the outcome, whatever it is.
    with contextlib.suppress(OSError):
        urllib.request.urlopen(url, json.dumps(body).encode(), TIMEOUT_S).read()


def send(port: int, rng: random.Random, count: int, rate: float) -> None:
    """Poisson arrivals, whether or not earlier requests have ended."""
    with ThreadPoolExecutor(count) as clients:
        for _ in range(count):
            time.sleep(rng.expovariate(rate))
            clients.submit(ask, port, " ".join(rng.choices(WORDS, k=rng.randint(*PROMPT_WORDS))))


def wait_until_ready(port: int) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(f"http://{HOST}:{port}/health", timeout=TIMEOUT_S).read()
            return
        time.sleep(0.2)
    raise RuntimeError(f"the engine on port {port} did not load its model")


def measure(args: argparse.Namespace, policy: str, folder: Path) -> str:
    """Starts everything afresh, so that neither policy finds the other's prompts cached."""
    config = ""
    with contextlib.ExitStack() as running:
        for name, flags in ENGINE_FLAGS.items():
            port = free_port()
            start = [ROOT / "tests/real/engines/start.sh", ENGINES, "llamacpp", port, *flags]
            running.enter_context(serving(start, port, folder / f"{name}.log"))
            wait_until_ready(port)
            config += f'backends.{name}.url = "http://{HOST}:{port}"\n'
        (folder / "config.toml").write_text(config)
        port = free_port()
        serve = [args.binary, "serve", "--config", folder / "config.toml", "--data-dir", folder]
        serve += ["--policy", policy, "--slo", args.slo]
        serve += ["--listen", f"{HOST}:{port}", "--admin-listen", f"{HOST}:{free_port()}"]
        running.enter_context(serving(serve, port, folder / "gateway.log"))
        rng = random.Random(args.seed)
        send(port, rng, WARM_UP_REQUESTS, args.rate)
        time.sleep(1)
        warmed_up = time.monotonic()
        send(port, rng, args.requests, args.rate)
    since = f"{time.monotonic() - warmed_up + 0.5}s"
    report = [args.binary, "report", "--data-dir", folder, "--by", "backend", "--since", since]
    figures = json.loads(subprocess.check_output([*report, "--format", "json"]))
    total = figures["total"]
    shares = ", ".join(f"{row['backend']} {row['requests']}" for row in figures["groups"])
    ttft = " | ".join(f"{total['ttft_ms'][rank]:.0f}" for rank in ("p50", "p99"))
    return f"| `{policy}` | {total['slo_attainment']:.0%} | {ttft} | {shares} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/tailwise")
    parser.add_argument("--slo", default="ttft=3s,tpot=300ms")
    parser.add_argument("--rate", type=float, default=0.7, help="requests a second")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (ENGINES / "llamacpp").is_dir():
        parser.error(f"no engines in {ENGINES}; tests/real/run installs them")
    print("| Policy | Attainment | TTFT p50, ms | TTFT p99, ms | Requests |")
    print("|---|---|---|---|---|")
    for policy in ("least-requests", "slo"):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(args, policy, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
