#!/usr/bin/env python3
"""Measures the gateway's own CPU time and memory against nginx's, in front of a stub backend."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from rig.load import Load
from rig.processes import free_port, serving
from rig.proxies import Nginx, Proxy, Tailwise
from rig.usage import cpu_seconds, peak_megabytes

ROOT = Path(__file__).resolve().parent.parent
WARM_UP_S = 1
# Lets work that a proxy puts off, such as writing its journal, fall inside the measurement.
SETTLE_S = 0.5
LOADS = {
    "256-token request, µs": Load(256, 16, stream=False, per_second=500),
    "8,192-token request, µs": Load(8192, 16, stream=False, per_second=200),
    "Streamed chunk, µs": Load(256, 200, stream=True, per_second=20),
}
MEMORY = "Peak memory, MB"

Figures = dict[str, float]


@dataclass
class Phase:
    column: str
    load: Load
    warm_up: list[bytes]
    measured: list[bytes]

    def microseconds_each(self, pid: int, port: int) -> float:
        self.load.send(port, self.warm_up)
        time.sleep(SETTLE_S)
        before = cpu_seconds(pid)
        self.load.send(port, self.measured)
        time.sleep(SETTLE_S)
        units = len(self.measured) * (self.load.output_tokens if self.load.stream else 1)
        return (cpu_seconds(pid) - before) * 1e6 / units


def measure(proxy: Proxy, backend_port: int, phases: list[Phase]) -> Figures:
    """In a new process, which has seen none of the prompts."""
    port = free_port()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with serving(proxy.command(folder, port, backend_port), port, folder / "log") as pid:
            figures = {phase.column: phase.microseconds_each(pid, port) for phase in phases}
            return figures | {MEMORY: peak_megabytes(pid)}


def race(proxies: list[Proxy], seconds: float, repeats: int) -> dict[str, list[Figures]]:
    rng = random.Random(0)
    phases = [
        Phase(column, load, load.requests(WARM_UP_S, rng), load.requests(seconds, rng))
        for column, load in LOADS.items()
    ]
    runs: dict[str, list[Figures]] = {proxy.name: [] for proxy in proxies}
    port = free_port()
    stub = [sys.executable, ROOT / "benches/rig/stub.py", port]
    with tempfile.TemporaryDirectory() as folder, serving(stub, port, Path(folder) / "log"):
        for repeat in range(repeats):
            first = repeat % len(proxies)
            for proxy in proxies[first:] + proxies[:first]:
                print(f"repeat {repeat + 1} of {repeats}: {proxy.name}", file=sys.stderr)
                runs[proxy.name].append(measure(proxy, port, phases))
    return runs


def print_table(runs: dict[str, list[Figures]], baseline: str) -> None:
    """Each cell is the median and the range. A ratio compares runs of the same repeat."""
    columns = [*LOADS, MEMORY]

    def print_row(label: str, repeats: list[Figures], digits: int) -> None:
        cells = []
        for column in columns:
            values = [figures[column] for figures in repeats]
            low, middle, high = min(values), statistics.median(values), max(values)
            cells.append(f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})")
        print(f"| {label} | {' | '.join(cells)} |")

    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, repeats in runs.items():
        print_row(name, repeats, digits=1)
    for name, repeats in runs.items():
        if name != baseline:
            pairs = zip(repeats, runs[baseline], strict=True)
            ratios = [{key: own[key] / base[key] for key in columns} for own, base in pairs]
            print_row(f"{name}, times {baseline}", ratios, digits=2)


def build_release() -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/tailwise"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="measure this instead of a new release build")
    parser.add_argument("--tokenizer", help="also measure the gateway with this tokenizer")
    parser.add_argument("--tenants", type=positive, nargs="+", default=[], help="and with so many")
    parser.add_argument("--threads", type=positive, default=1, help="for each proxy (default 1)")
    parser.add_argument("--seconds", type=positive, default=4, help="of each load (default 4)")
    parser.add_argument("--repeats", type=positive, default=5, help="(default 5)")
    args = parser.parse_args()

    binary = args.binary.resolve() if args.binary else build_release()
    baseline = Nginx(args.threads)
    proxies: list[Proxy] = [baseline, Tailwise(binary, args.threads)]
    if args.tokenizer:
        proxies.append(Tailwise(binary, args.threads, args.tokenizer))
    proxies += [Tailwise(binary, args.threads, tenants=count) for count in args.tenants]
    print_table(race(proxies, args.seconds, args.repeats), baseline.name)


if __name__ == "__main__":
    main()
