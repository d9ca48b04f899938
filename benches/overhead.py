#!/usr/bin/env python3
"""Measures what the gateway costs against other proxies, in front of the same stub backends."""

import argparse
import math
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.bench.alone import ALONE
from harness.bench.compared import (
    CLOSED_LOADS,
    COMPARED,
    CORE_USED,
    FIXED_LOADS,
    TURN,
    Bench,
    Figures,
    turn_cpu,
)
from harness.bench.load import Loader, build
from harness.bench.machine import raise_file_limit, set_core_aside, unwind_on_sigterm
from harness.bench.proxies import ROUTER_FLAGS, Haproxy, Nginx, Proxy, Router, Tailwise, running
from harness.bench.tables import number, print_table, spread
from harness.engine import GPT2

NGINX = "nginx"
BASELINE = "baseline"
# The contenders that the others are divided by, and the Markdown style of each ratio.
REFERENCES = {NGINX: ("bold", "**"), BASELINE: ("italics", "*")}
USUAL = [NGINX, "haproxy", "tailwise", "tailwise-gpt2", *ROUTER_FLAGS]
UNUSUAL = ["tailwise-tenants", "tailwise-threads"]
LOADS = FIXED_LOADS | CLOSED_LOADS
BACKENDS = 2
COLUMNS_A_TABLE = 7
BUSY_PERCENT = 90
SMOKE = {"contenders": [NGINX, "tailwise"], "seconds": 0.2, "repeats": 1}

Runs = dict[str, list[Figures]]


def contenders(names: list[str], binary: Path, tokenizer: Path) -> dict[str, Proxy]:
    if "tailwise-gpt2" in names and not tokenizer.exists():
        sys.exit(f"{tokenizer} is missing: tests/real/run installs it, or pass --tokenizer")
    known: dict[str, Proxy] = {
        NGINX: Nginx(),
        "haproxy": Haproxy(),
        "tailwise": Tailwise(binary),
        "tailwise-gpt2": Tailwise(binary, tokenizer=tokenizer),
        "tailwise-tenants": Tailwise(binary, tenants=10_000),
        "tailwise-threads": Tailwise(binary, threads=2),
    }
    return {name: known.get(name) or Router(name) for name in names}


def compare(bench: Bench, proxies: dict[str, Proxy], measures: list[str], repeats: int) -> Runs:
    """Each repeat starts every proxy anew, and another one goes first."""
    runs: Runs = {name: [] for name in proxies}
    names = list(proxies)
    for repeat in range(repeats):
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            print(f"repeat {repeat + 1} of {repeats}: {name}", file=sys.stderr)
            figures: Figures = {}
            with running(proxies[name], bench.backends, bench.core) as server:
                for measure in measures:
                    figures |= COMPARED[measure](bench, server)
            runs[name].append(figures)
    return runs


def print_comparison(runs: Runs) -> None:
    def cell(name: str, column: str) -> str:
        own = [figures[column] for figures in runs[name]]
        parts = [spread(own)]
        for reference, (_, mark) in REFERENCES.items():
            base = [figures[column] for figures in runs.get(reference, [])]
            if name != reference and column != CORE_USED and min(base, default=0) > 0:
                ratio = statistics.median(a / b for a, b in zip(own, base, strict=True))
                parts.append(f"{mark}{ratio:.2f}x{mark}")
        return ", ".join(parts)

    columns = list(next(iter(runs.values()))[0])
    for first in range(0, len(columns), COLUMNS_A_TABLE):
        shown = columns[first : first + COLUMNS_A_TABLE]
        print_table(["", *shown], ([name, *(cell(name, it) for it in shown)] for name in runs))
    keys = [
        f"in {style}, the median ratio to {reference} in the same repeat"
        for reference, (style, _) in REFERENCES.items()
        if reference in runs
    ]
    print("; ".join(["Medians and ranges", *keys]) + ".\n")
    if CORE_USED in columns:
        used = {name: statistics.median(it[CORE_USED] for it in runs[name]) for name in runs}
        if unsaturated := ", ".join(name for name in runs if used[name] < BUSY_PERCENT):
            print(f"The generator's core was the limit, and not the proxy's, for: {unsaturated}.\n")


def measure_alone(bench: Bench, proxies: dict[str, Proxy], measures: list[str]) -> None:
    rows = []
    for measure in measures:
        figures_of, names = ALONE[measure]
        for name in names:
            if isinstance(gateway := proxies.get(name), Tailwise):
                print(f"{measure}: {name}", file=sys.stderr)
                rows += [[key, name, number(it)] for key, it in figures_of(bench, gateway).items()]
    if rows:
        print_table(["Measure", "Contender", "Value"], rows)


def keep_busy(bench: Bench, proxy: Proxy, load: str) -> None:
    with running(proxy, bench.backends, bench.core) as server:
        print(f"pid {server.pid}, port {server.port}, admin port {server.admin_port}", flush=True)
        if load == TURN:
            print(turn_cpu(bench, server))
        else:
            print(bench.loader.send(server, LOADS[load], bench.seconds))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    measures = [*COMPARED, *ALONE]
    add("--binary", type=Path, help="measure this instead of a new release build")
    add("--baseline", type=Path, metavar="PATH", help="an older binary to compare with")
    add("--loader", type=Path, help="use this instead of a new build of benches/load")
    add("--tokenizer", type=Path, default=GPT2 / "tokenizer.json", help="GPT-2's")
    add("--contenders", nargs="+", choices=[*USUAL, *UNUSUAL], default=USUAL)
    add("--measures", nargs="+", choices=measures, default=measures)
    add("--seconds", type=float, default=1, help="of each load (default 1)")
    add("--repeats", type=int, default=3, help="of the comparison (default 3)")
    add("--steady", choices=[*LOADS, TURN], help="print a contender's pid; load it for --seconds")
    add("--smoke", action="store_true", help="only show that it runs: small loads, debug builds")
    if parser.parse_args().smoke:
        parser.set_defaults(**SMOKE)
    args = parser.parse_args()
    if not 0 < args.seconds < math.inf or args.repeats < 1:
        parser.error("--seconds and --repeats must be positive")
    if args.steady and (len(args.contenders) != 1 or args.baseline):
        parser.error("--steady needs exactly one of --contenders, and no --baseline")
    if args.baseline and not args.baseline.is_file():
        parser.error(f"--baseline: {args.baseline} is not a file")
    return args


def main() -> None:
    args = arguments()
    binary = args.binary.resolve() if args.binary else build("tailwise", not args.smoke)
    loader = Loader(
        args.loader.resolve() if args.loader else build("tailwise-load", not args.smoke)
    )
    proxies = contenders(args.contenders, binary, args.tokenizer.resolve())
    if args.baseline:
        proxies[BASELINE] = Tailwise(args.baseline.resolve())
    raise_file_limit()
    core = set_core_aside()
    with loader.stubs(BACKENDS) as backends:
        bench = Bench(loader, backends, core, args.seconds, scale=0.1 if args.smoke else 1)
        if args.steady:
            keep_busy(bench, proxies[args.contenders[0]], args.steady)
            return
        if compared := [name for name in COMPARED if name in args.measures]:
            print_comparison(compare(bench, proxies, compared, args.repeats))
        measure_alone(bench, proxies, [name for name in ALONE if name in args.measures])


if __name__ == "__main__":
    unwind_on_sigterm()
    main()
