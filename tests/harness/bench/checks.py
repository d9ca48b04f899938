"""What must hold after a chaos run. Some checks only show that the faults took effect."""

import contextlib
import sqlite3
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from harness.bench.load import Server
from harness.bench.tables import number, print_table
from harness.web import metrics

# The allocator keeps some of what the worst outage so far needed.
FLAT_RATIO, FLAT_SLACK_MB = 1.1, 3
GAUGES = ("backend_in_flight", "queued_requests", "tenant_in_flight", "tenant_queued_requests")
FAILURES = {
    "ErrorBeforeToken": "Errors before any token",
    "EndedInErrorEvent": "Streams that ended in an error event",
    "Hung": "Clients that gave up waiting",
    "OutOfOrder": "Replies with text lost or repeated",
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


def check_replies(tally: Any) -> list[Check]:
    for ending, examples in tally["examples"].items():
        print(*(f"{ending}: {it}" for it in examples), sep="\n", file=sys.stderr)
    endings = tally["endings"]
    return [
        some("Whole replies", endings.get("Whole", 0)),
        some("Requests abandoned by their clients", endings.get("Abandoned", 0)),
        *(none(label, endings.get(ending, 0)) for ending, label in FAILURES.items()),
    ]


def check_metrics(gateways: list[Server]) -> list[Check]:
    series = [pair for it in gateways for pair in metrics(it.admin_url).items()]

    def values(prefix: str) -> list[float]:
        return [value for name, value in series if name.startswith(f"tailwise_{prefix}")]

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


def check_journals(journals: list[Path], requests: int, tally: Any) -> list[Check]:
    records = bytearray(requests)
    for journal in journals:
        with contextlib.closing(sqlite3.connect(journal)) as database:
            for (name,) in database.execute("SELECT id FROM requests"):
                if name.isdecimal() and int(name) < requests:
                    records[int(name)] += 1
    left, unsent = set(tally["abandoned"]), set(tally["not_sent_whole"])
    lost = {nth for nth, count in enumerate(records) if not count} - unsent
    return [
        none("Requests with several records", requests - records.count(0) - records.count(1)),
        none("Requests without a record, of clients that stayed", len(lost - left)),
        none("Requests without a record, of clients that left", len(lost & left)),
    ]


def check_memory(name: str, memory: list[float]) -> Check:
    """The first fifth fills the caches, so the last is held against the second."""
    fifths = [memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5 + 1] for n in range(5)]
    medians = [statistics.median(fifth) for fifth in fifths]
    flat = medians[-1] <= medians[1] * FLAT_RATIO + FLAT_SLACK_MB
    return Check(f"MB of {name} in each fifth of the run", ", ".join(map(number, medians)), flat)


def conclude(checks: list[Check]) -> NoReturn:
    rows = ([it.label, str(it.found), "ok" if it.passed else "FAILED"] for it in checks)
    print_table(["Check", "Found", "Verdict"], rows)
    sys.exit(not all(check.passed for check in checks))
