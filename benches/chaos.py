#!/usr/bin/env python3
"""Checks that no reply is lost or corrupted while backends fail, clients leave and configs change.

Exits 1 if a check fails.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.bench.checks import (
    Check,
    check_journal,
    check_memory,
    check_metrics,
    check_replies,
    some,
)
from harness.bench.havoc import Havoc, Stub
from harness.bench.load import Loader, build
from harness.bench.machine import raise_file_limit, unwind_on_sigterm
from harness.bench.proxies import Tailwise, new_site, running_at
from harness.bench.tables import print_table
from harness.bench.usage import resident_megabytes
from harness.process import reserved_ports

CLIENTS = 512
TICK_S = 0.1
# Enough for the timeouts below to end whatever a frozen backend still holds.
QUIET_S = 3


def settings(backends: int, ttft_ms: int = 2000) -> str:
    """Each backend may be tried, as all but one can fail under the same request."""
    return f"""slo.ttft = "{ttft_ms}ms"
        journal.max_size = "16GiB"
        limits.first_token_timeout = "2s"
        limits.stream_idle_timeout = "2s"
        limits.max_attempts = {backends}"""


def endure(command: list[str], havoc: Havoc) -> tuple[Any, list[float]]:
    """The clients' tally, and the gateway's memory at each tick."""
    memory = []
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as clients:
        try:
            while clients.poll() is None:
                havoc.step()
                memory.append(resident_megabytes(havoc.gateway_pid))
                time.sleep(TICK_S)
        finally:
            clients.kill()
        if clients.returncode:
            sys.exit("the load generator failed")
        output.seek(0)
        return json.load(output), memory


def run(args: argparse.Namespace, binary: Path, loader: Loader) -> list[Check]:
    # One backend alone has a slot for every client.
    gateway = Tailwise(binary, args.threads, slots=2 * CLIENTS, settings=settings(args.backends))
    with reserved_ports(args.backends) as ports, new_site(ports) as site:

        def good_config(rng: random.Random) -> str:
            changed = settings(args.backends, ttft_ms=rng.randint(1000, 3000))
            return replace(gateway, settings=changed, tenants=rng.randint(1, 4)).config(site)

        stubs = [Stub(loader.program, port) for port in ports]
        try:
            with running_at(site, gateway, core=None) as server:
                file = site.folder / "tailwise.toml"
                havoc = Havoc(stubs, server.pid, file, good_config, random.Random(args.seed))
                load = {it: getattr(args, it) for it in ("requests", "per_second", "max_gap_ms")}
                began = time.monotonic()
                tally, memory = endure(
                    loader.command("chaos", server, clients=CLIENTS, **load), havoc
                )
                print(f"{args.requests:,} requests in {time.monotonic() - began:.0f} s.\n")
                time.sleep(QUIET_S)
                gauges = check_metrics(server)
        finally:
            for stub in stubs:
                stub.kill()
        journal = check_journal(site.folder / "journal.db", args.requests, tally)
        if args.keep:
            shutil.copytree(site.folder, args.keep, dirs_exist_ok=True)
    faults = [some(kind.capitalize(), havoc.done[kind]) for kind in ("kills", "freezes")]
    return [*faults, *check_replies(tally), *journal, *gauges, check_memory(memory)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, help="check this instead of a new release build")
    add("--loader", type=Path, help="use this instead of a new build of benches/load")
    add("--requests", type=int, default=1_000_000, help="(default 1,000,000)")
    add("--per-second", type=int, default=5000, help=f"while under {CLIENTS} are open (5,000)")
    add("--max-gap-ms", type=int, default=10, help="between a reply's chunks (default 10)")
    add("--backends", type=int, default=4, help="(default 4)")
    add("--threads", type=int, default=2, help="of the gateway (default 2)")
    add("--seed", type=int, default=0, help="of the faults' targets and lengths")
    add("--keep", type=Path, help="copy the gateway's log and journal to this folder")
    add("--debug", action="store_true", help="make debug builds")
    args = parser.parse_args()
    if min(args.requests, args.per_second, args.backends - 1) < 1:
        parser.error("it needs a request, a rate and two backends")

    binary = args.binary.resolve() if args.binary else build("tailwise", not args.debug)
    loader = Loader(
        args.loader.resolve() if args.loader else build("tailwise-load", not args.debug)
    )
    raise_file_limit()
    checks = run(args, binary, loader)
    rows = ([it.label, str(it.found), "ok" if it.passed else "FAILED"] for it in checks)
    print_table(["Check", "Found", "Verdict"], rows)
    sys.exit(not all(check.passed for check in checks))


if __name__ == "__main__":
    unwind_on_sigterm()
    main()
