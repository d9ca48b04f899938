"""What must hold after a chaos run. Some checks only show that the faults took effect."""

import contextlib
import sqlite3
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from harness.bench.load import Server
from harness.bench.tables import number
from harness.web import metrics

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


def check_replies(tally: Any) -> list[Check]:
    for ending, examples in tally["examples"].items():
        print(*(f"{ending}: {it}" for it in examples), sep="\n", file=sys.stderr)
    endings = tally["endings"]
    return [
        some("Whole replies", endings.get("Whole", 0)),
        some("Requests abandoned by their clients", endings.get("Abandoned", 0)),
        some("Broken streams that ended in an error event", endings.get("EndedInErrorEvent", 0)),
        *(none(label, endings.get(ending, 0)) for ending, label in FAILURES.items()),
    ]


def check_metrics(gateway: Server) -> list[Check]:
    series = metrics(gateway.admin_url)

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


def check_journal(journal: Path, requests: int, tally: Any) -> list[Check]:
    with contextlib.closing(sqlite3.connect(journal)) as database:
        records = dict(database.execute("SELECT id, count(*) FROM requests GROUP BY id"))
    left = set(tally["abandoned"])
    stayed = set(range(requests)).difference(left, tally["not_sent_whole"])
    checks = [none("Requests with several records", sum(count > 1 for count in records.values()))]
    for kind, owed in (("stayed", stayed), ("left", left)):
        label = f"Requests without a record, of {len(owed):,} sent whole by clients that {kind}"
        checks.append(none(label, sum(str(nth) not in records for nth in owed)))
    return checks


def check_memory(memory: list[float]) -> Check:
    """The first fifth fills the caches, so the last is held against the second."""
    fifths = [memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5 + 1] for n in range(5)]
    medians = [statistics.median(fifth) for fifth in fifths]
    flat = medians[-1] <= medians[1] * FLAT_RATIO + FLAT_SLACK_MB
    return Check("Memory in each fifth of the run, MB", ", ".join(map(number, medians)), flat)
