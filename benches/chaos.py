#!/usr/bin/env python3
"""Checks that no reply is lost or corrupted while backends fail, clients leave and configs change.

Exits 1 if a check fails.
"""

import argparse
import contextlib
import json
import random
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rig.calls import metrics
from rig.havoc import Havoc, Stub
from rig.load import Loader, Server, build
from rig.processes import raise_file_limit, reserved_ports
from rig.proxies import Tailwise, new_site, running_at
from rig.tables import number, print_table
from rig.usage import resident_megabytes

CLIENTS = 512
TICK_S = 0.1
# Enough for the timeouts below to end whatever a frozen backend still holds.
QUIET_S = 3
# The allocator keeps some of what the worst outage so far needed.
FLAT_RATIO, FLAT_SLACK_MB = 1.1, 3
GAUGES = ("backend_in_flight", "queued_requests", "tenant_in_flight", "tenant_queued_requests")
FAILURES = {
    "ErrorBeforeToken": "Errors before any token, with a healthy backend that had room",
    "LooksComplete": "Truncated replies that look complete",
    "CutOff": "Replies that broke off without an error event",
}


class Check(NamedTuple):
    label: str
    found: object
    passed: bool


def none(label: str, count: float) -> Check:
    return Check(label, f"{count:,.0f}", count == 0)


def some(label: str, count: float) -> Check:
    return Check(label, f"{count:,.0f}", count > 0)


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


def check_metrics(gateway: Server) -> list[Check]:
    series = metrics(gateway)

    def values(prefix: str) -> list[float]:
        return [value for name, value in series.items() if name.startswith(f"tailwise_{prefix}")]

    checks = [
        some("Attempts that failed", sum(values("failed_attempts_total"))),
        some("Reloads applied", sum(values('config_reloads_total{result="ok"'))),
        some("Reloads refused", sum(values('config_reloads_total{result="error"'))),
    ]
    for gauge in GAUGES:
        found = values(gauge)
        shown = f"{sum(found):.0f} over {len(found)} series"
        checks.append(Check(f"`tailwise_{gauge}` at the end", shown, set(found) == {0}))
    return checks


def check_journal(journal: Path, requests: int, not_sent_whole: list[int]) -> list[Check]:
    with contextlib.closing(sqlite3.connect(journal)) as database:
        records = dict(database.execute("SELECT id, count(*) FROM requests GROUP BY id"))
    owed = set(range(requests)).difference(not_sent_whole)
    missing = [nth for nth in owed if str(nth) not in records]
    if missing:
        print(f"Without a record: requests {missing[:10]}", file=sys.stderr)
    return [
        none(f"Requests without a record, of {len(owed):,} sent whole", len(missing)),
        none("Requests with more than one record", sum(count > 1 for count in records.values())),
    ]


def check_memory(memory: list[float]) -> Check:
    """The first fifth fills the caches, so the last is held against the second."""
    fifths = [memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5 + 1] for n in range(5)]
    medians = [statistics.median(fifth) for fifth in fifths]
    flat = medians[-1] <= medians[1] * FLAT_RATIO + FLAT_SLACK_MB
    return Check("Memory in each fifth of the run, MB", ", ".join(map(number, medians)), flat)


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
                load = {"requests": args.requests, "per_second": args.per_second}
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
        journal = check_journal(site.folder / "journal.db", args.requests, tally["not_sent_whole"])
        if args.keep:
            shutil.copytree(site.folder, args.keep, dirs_exist_ok=True)
    for ending, examples in tally["examples"].items():
        print(*(f"{ending}: {it}" for it in examples), sep="\n", file=sys.stderr)
    endings = tally["endings"]
    return [
        *(some(kind.capitalize(), havoc.done[kind]) for kind in ("kills", "freezes")),
        some("Whole replies", endings.get("Whole", 0)),
        some("Requests abandoned by their clients", endings.get("Abandoned", 0)),
        some(
            "Streams that broke, and ended in an error event", endings.get("EndedInErrorEvent", 0)
        ),
        *(none(label, endings.get(ending, 0)) for ending, label in FAILURES.items()),
        *journal,
        *gauges,
        check_memory(memory),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, help="check this instead of a new release build")
    add("--requests", type=int, default=1_000_000, help="(default 1,000,000)")
    add("--per-second", type=int, default=5000, help=f"while under {CLIENTS} are open (5,000)")
    add("--backends", type=int, default=4, help="(default 4)")
    add("--threads", type=int, default=2, help="of the gateway (default 2)")
    add("--seed", type=int, default=0, help="of the faults' targets and lengths")
    add("--keep", type=Path, help="copy the gateway's log and journal to this folder")
    add("--debug", action="store_true", help="make debug builds")
    args = parser.parse_args()
    if min(args.requests, args.per_second, args.backends - 1) < 1:
        parser.error("it needs a request, a rate and two backends")

    binary = args.binary.resolve() if args.binary else build("tailwise", not args.debug)
    loader = Loader(build("tailwise-load", not args.debug))
    raise_file_limit()
    checks = run(args, binary, loader)
    rows = ([it.label, str(it.found), "ok" if it.passed else "FAILED"] for it in checks)
    print_table(["Check", "Found", "Verdict"], rows)
    sys.exit(not all(check.passed for check in checks))


if __name__ == "__main__":
    main()
