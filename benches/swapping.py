#!/usr/bin/env python3
"""Times traffic for two models on an Ollama with room for one, directly and through the gateway."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import ROOT
from harness.bench.tables import number, print_table, spread
from harness.engine import INSTALLED
from harness.gateway import Gateway
from harness.swapping import MODELS, SwappingEngine
from harness.web import fetch, page

# Clients start this far apart, so that their first requests arrive interleaved.
STAGGER_S = 0.02
REQUESTS = 24
# Each client's models, which it asks in turn with no pause.
TRAFFIC: dict[str, list[Sequence[str]]] = {
    "burst": [[model] for model in MODELS * (REQUESTS // 2)],
    "2-clients": [[model] * (REQUESTS // 2) for model in MODELS],
    "8-clients": [[model] * (REQUESTS // 8) for model in MODELS * 4],
    "4-alternating": [order * (REQUESTS // 8) for order in (MODELS, MODELS[::-1]) * 2],
}


@dataclass
class Run:
    seconds: float
    loads: int
    slowest_s: float


def timed_request(url: str, model: str, tokens: int) -> float:
    messages = [{"role": "user", "content": "Write a very long story."}]
    body = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0}
    started = time.monotonic()
    status, text = fetch(f"{url}/v1/chat/completions", body | {"stream": True})
    if status != 200 or '"finish_reason":"length"' not in text:
        sys.exit(f"{url} answered {status}: {text[-300:]}")
    return time.monotonic() - started


def run(engine: SwappingEngine, url: str, clients: list[Sequence[str]], tokens: int) -> Run:
    def client(nth: int) -> float:
        time.sleep(nth * STAGGER_S)
        return max(timed_request(url, model, tokens) for model in clients[nth])

    loads, started = engine.loads(), time.monotonic()
    with ThreadPoolExecutor(len(clients)) as threads:
        slowest = max(threads.map(client, range(len(clients))))
    return Run(time.monotonic() - started, engine.loads() - loads, slowest)


def unload(engine: SwappingEngine) -> None:
    for loaded in engine.get("/api/ps")["models"]:
        page(f"{engine.url}/api/generate", {"model": loaded["name"], "keep_alive": 0})
    engine.wait_until(lambda: not engine.get("/api/ps")["models"])


def compare(
    engine: SwappingEngine, clients: list[Sequence[str]], tokens: int, binary: Path
) -> tuple[Run, Run]:
    unload(engine)
    direct = run(engine, engine.url, clients, tokens)
    unload(engine)
    with (
        tempfile.TemporaryDirectory() as name,
        Gateway(Path(name), "--backend", engine.url, binary=binary) as gateway,
    ):
        gateway.wait_until_ready(backends=1)
        return direct, run(engine, gateway.url, clients, tokens)


def cells(runs: Sequence[Run]) -> list[str]:
    loads = statistics.median(run.loads for run in runs)
    slowest = statistics.median(run.slowest_s for run in runs)
    return [spread([run.seconds for run in runs]), f"{loads:g}", number(slowest)]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--binary", type=Path, default=ROOT / "target/release/tailwise")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--tokens", type=int, default=8, help="in each reply")
    arguments.add_argument("--traffic", nargs="+", choices=TRAFFIC, default=list(TRAFFIC))
    args = arguments.parse_args()
    if not (INSTALLED / "ollama").is_dir():
        sys.exit(f"no ollama in {INSTALLED}; tests/real/run installs it")
    rows = []
    with tempfile.TemporaryDirectory() as name, SwappingEngine("ollama", Path(name)) as engine:
        engine.wait_until_ready()
        # So that no run pays for reading the weights from the disk.
        run(engine, engine.url, [MODELS], args.tokens)
        for traffic in args.traffic:
            pairs = []
            for _ in range(args.rounds):
                pairs.append(compare(engine, TRAFFIC[traffic], args.tokens, args.binary))
                print(traffic, *pairs[-1], file=sys.stderr)
            direct, proxied = zip(*pairs, strict=True)
            gain = spread([one.seconds / other.seconds for one, other in pairs])
            rows.append([f"`{traffic}`", *cells(direct), *cells(proxied), gain])
    each = ["Loads", "Slowest request, s"]
    print_table(["Traffic", "Direct, s", *each, "Gateway, s", *each, "Times as fast"], rows)


if __name__ == "__main__":
    main()
