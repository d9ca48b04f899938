#!/usr/bin/env python3
"""Measures the time and memory of `tailwise report` over journals of made-up records."""

import contextlib
import os
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

from rig.tailwise import ROOT, parser

# Twenty requests a second over six backends, each a stream with 16 distinct gaps.
FILL = """
WITH RECURSIVE numbers(n) AS (SELECT :first UNION ALL SELECT n + 1 FROM numbers WHERE n < :last),
times AS (SELECT n, 50000 + n * 7919 % 2100000 AS ttft, 9000 + n * 104729 % 30000 AS tpot,
    20 + n * 31 % 400 AS output FROM numbers)
INSERT INTO requests (arrived_at_us, id, conversation, tenant, model, backend, engine, labels,
    endpoint, streamed, outcome, status, finish_reason, attempts, queued_us, tenant_queued_us,
    dispatched_after_us, ttft_us, tpot_us, e2e_us, prompt_tokens, prompt_tokens_estimated,
    cached_tokens, output_tokens, output_tokens_estimated, concurrency, kv_usage, preemptions,
    slo_ttft_us, slo_ttft_per_1k_tokens_us, slo_tpot_us, slo_percentile, verdict, gaps_total_us,
    gaps, prefix_hashes)
SELECT 1767225600000000 + n * 50000 - ttft - tpot * output, printf('req_%032x', n), n / 4,
    'tenant-' || (n % 23), 'qwen3-8b', 'backend-' || (n % 6), 'vllm', '{"gpu":"A100 40GB"}',
    'chat', 1, 'ok', 200, 'stop', 1, 900, 0, 1000, ttft, tpot, ttft + tpot * output,
    100 + n * 37 % 4000, 0, 64, output, 0, 17, 0.4, 0, 2000000, 0, 100000, 99.0,
    iif(ttft > 2000000, 'missed', 'met'), tpot * output, :gaps, zeroblob(32)
FROM times
"""
GAPS = bytes([0x80, 0x04, 9] + [3, 13] * 15)


def grow(journal: Path, first: int, last: int) -> None:
    with contextlib.closing(sqlite3.connect(journal)) as database:
        if first == 1:
            database.executescript((ROOT / "crates/store/src/journal/schema/1.sql").read_text())
            database.executescript("PRAGMA application_id = 0x546C7773; PRAGMA user_version = 1")
        database.execute(FILL, {"first": first, "last": last, "gaps": GAPS})
        database.commit()


def measure(command: list[str]) -> str:
    began = time.monotonic()
    report = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(report.pid, 0)
    if status != 0:
        raise SystemExit(f"{command} failed")
    return f"{time.monotonic() - began:.1f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--records", type=int, nargs="+", default=[1_000_000, 10_000_000])
    args = arguments.parse_args()
    groupings = ("backend", "tenant,day", "backend,concurrency")
    print(f"| Records | {' | '.join(f'`--by {keys}`' for keys in groupings)} |\n{'|---' * 4}|")
    with tempfile.TemporaryDirectory() as folder:
        stored = 0
        for records in sorted(args.records):
            grow(Path(folder) / "journal.db", stored + 1, records)
            stored = records
            report = [str(args.binary), "report", "--data-dir", folder, "--by"]
            cells = " | ".join(measure([*report, keys]) for keys in groupings)
            print(f"| {records:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
