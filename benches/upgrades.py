#!/usr/bin/env python3
"""Checks that no request fails and no record is lost while one gateway is upgraded under load.

Exits 1 if a check fails.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.bench.caps import check_caps, spans_logged
from harness.bench.checks import Check, check_journals, check_replies, conclude
from harness.bench.havoc import Victim
from harness.bench.machine import unwind_on_sigterm
from harness.bench.proxies import new_site, running_at
from harness.bench.trial import CAP, Capped, common_flags, programs, send_all
from harness.process import SHORT_PATIENCE_S, has_ended, reserved_ports, wait_for
from harness.web import page

BACKENDS = 2
# Two processes can take the same free slots before each hears of the other.
CAP_IN_OVERLAP = 2 * CAP


def stop(pid: int) -> None:
    """The newest process ends last."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    wait_for("the gateway to end", lambda: has_ended(pid), SHORT_PATIENCE_S)


def run(args: argparse.Namespace, stack: contextlib.ExitStack) -> list[Check]:
    binary, loader = programs(args)
    ports = stack.enter_context(reserved_ports(BACKENDS))
    site = stack.enter_context(new_site(ports))
    stub_logs = [site.folder / f"stub-{port}" for port in ports]
    for port, log in zip(ports, stub_logs, strict=True):
        stack.enter_context(Victim(loader.program, "stub", port, "--log", log))

    with running_at(site, Capped(binary, args.threads), None) as server:
        token = (site.folder / "admin.token").read_text().strip()
        period_s = args.requests / args.per_second / (args.upgrades + 1)
        began, pids = time.monotonic(), [server.pid]
        took: list[float] = []

        def each_tick() -> None:
            now = time.monotonic()
            if len(took) < args.upgrades and now >= began + period_s * len(pids):
                pids.append(json.loads(page(f"{server.admin_url}/api/upgrade", {}, token))["pid"])
                took.append(time.monotonic() - now)

        try:
            tally = send_all(args, loader, [server], each_tick)
        finally:
            stop(pids[-1])

    if args.keep:
        shutil.copytree(site.folder, args.keep, dirs_exist_ok=True)
    overlaps = spans_logged([site.folder / "log"], "has taken over", "old process has ended")
    timing = f"{len(took)}, in {statistics.median(took or [0]):.2f} s each"
    left = sum(not has_ended(pid) for pid in pids)
    return [
        Check("Upgrades", timing, len(took) == args.upgrades),
        Check("Processes left", left, left == 0),
        *check_replies(tally),
        *check_caps(stub_logs, overlaps, "while two processes ran", CAP_IN_OVERLAP),
        *check_journals([site.folder / "journal.db"], args.requests, tally),
    ]


def main() -> None:
    parser = common_flags(__doc__, requests=300_000)
    parser.add_argument("--upgrades", type=int, default=20, help="(default 20)")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        checks = run(args, stack)
    conclude(checks)


if __name__ == "__main__":
    unwind_on_sigterm()
    main()
