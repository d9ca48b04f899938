"""Checks caps against what the stubs saw, which owes nothing to the gateway's own counts."""

import bisect
import heapq
import math
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from harness.bench.checks import Check
from harness.bench.trial import CAP

# In seconds since 1970.
Span = tuple[float, float]
# A log line comes a little after its cause, and a request reaches a stub a little after its slot.
MARGIN_S = 1


def spans_logged(logs: Iterable[Path], begins: str, ends: str) -> list[Span]:
    """From each line with `begins` to the next with `ends`, in any of the gateways' logs."""
    edges = []
    for log in logs:
        for stamp, text in re.findall(rf"(?m)^(\d\S+Z) .*?({begins}|{ends})", log.read_text()):
            is_begin = text == begins
            at = datetime.fromisoformat(stamp).timestamp() + (-MARGIN_S if is_begin else MARGIN_S)
            edges.append((at, 1 if is_begin else -1))
    spans: list[Span] = []
    depth = 0
    for at, step in sorted(edges):
        if depth == 0:
            spans.append((at, math.inf))
        depth += step
        if depth == 0:
            spans[-1] = (spans[-1][0], at)
    return spans


def replies(stub_logs: Iterable[Path], tenant: str | None) -> list[Span]:
    found = []
    for log in stub_logs:
        with log.open() as lines:
            for began, ended, owner in map(str.split, lines):
                if tenant in (None, owner):
                    found.append((int(began) / 1e6, int(ended) / 1e6))
    return sorted(found)


def peaks(runs: list[Span], special: list[Span]) -> tuple[int, int]:
    """The most that ran at once when one began outside the `special` spans, and inside them."""
    most = [0, 0]
    ends: list[float] = []
    for began, ended in runs:
        while ends and ends[0] <= began:
            heapq.heappop(ends)
        heapq.heappush(ends, ended)
        at = bisect.bisect(special, (began, math.inf))
        is_special = at > 0 and began <= special[at - 1][1]
        most[is_special] = max(most[is_special], len(ends))
    return most[0], most[1]


def check_caps(stub_logs: list[Path], special: list[Span], when: str, bound: int) -> list[Check]:
    """`bound` is what the manual allows in the `special` spans. A cap that was never reached has
    not been tested, so that fails too."""
    checks = []
    for name, runs in (
        ("the capped tenant", replies(stub_logs, "0")),
        ("the capped backend", replies(stub_logs[:1], None)),
    ):
        usual, then = peaks(runs, special)
        holds = usual <= CAP <= max(usual, then)
        checks.append(Check(f"Most requests at once of {name}, of {CAP}", usual, holds))
        checks.append(Check(f"The same {when}, of {bound}", then, then <= bound))
    return checks
