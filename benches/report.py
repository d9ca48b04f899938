#!/usr/bin/env python3
"""Times `tailwise report` over a month of made-up records, in a journal of release 0.2.0: as it is,
and once a gateway has made its rollups. Ten million records take 3 GB in the temporary folder.

Exits 1 if a sum from the rollups differs from the records' own.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASED = ROOT / "tests/gateway/released/version_3/data"
MONTH_US = 29 * 86_400 * 1_000_000
SUMS = ("requests", "ok", "prompt_tokens", "output_tokens", "slo_met", "slo_missed")
CONFIG = """
listen = "127.0.0.1:0"
admin.listen = "127.0.0.1:0"
journal.max_size = "100GiB"
backends.unused.url = "http://127.0.0.1:1"
"""
# Streams of 10 tenants on 4 backends, in the order of their ends.
INSERT = """
WITH RECURSIVE n(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM n WHERE n + 1 < :records)
INSERT INTO requests (arrived_at_us, id, tenant, model, backend, engine, endpoint, streamed,
    outcome, status, attempts, queued_us, tenant_queued_us, dispatched_after_us, ttft_us, tpot_us,
    e2e_us, prompt_tokens, prompt_tokens_estimated, cached_tokens, output_tokens,
    output_tokens_estimated, slo_ttft_us, slo_ttft_per_1k_tokens_us, slo_tpot_us, slo_percentile,
    verdict, gaps_total_us, gaps, prefix_hashes)
SELECT :start + n * :step - e2e, printf('%032x', n), 'tenant-' || (kind % 10), 'chat',
    'gpu-' || (n % 4), 'vllm', 'chat', 1, 'ok', 200, 1, 0, 0, 200, ttft, tpot, e2e, prompt, 0,
    prompt / 2, output, 0, 2000000, 0, 100000, 99, iif(ttft > 2000000, 'missed', 'met'),
    e2e - ttft, gaps, zeroblob(16)
FROM n CROSS JOIN kinds ON kind = n * 7919 % :kinds
"""
KINDS = 10_007


def kind_of_stream(kind: int, rng: random.Random) -> tuple[int | bytes, ...]:
    ttft, tpot = int(rng.lognormvariate(12.5, 0.7)), rng.randrange(15_000, 40_000)
    output = rng.randrange(50, 500)
    # Twenty buckets of the histogram, from about 20 ms on.
    gaps = bytes([0xCE, 4, 1]) + bytes([rng.randrange(1, 4), output // 20]) * 19
    return kind, ttft, tpot, ttft + tpot * (output - 1), rng.randrange(100, 4000), output, gaps


def make_journal(folder: Path, records: int) -> None:
    shutil.copytree(RELEASED, folder)
    rng, now = random.Random(1), time.time_ns() // 1000
    with contextlib.closing(sqlite3.connect(folder / "journal.db")) as journal:
        journal.executescript("""
            PRAGMA journal_mode = OFF; DELETE FROM requests; DELETE FROM clock;
            CREATE TEMP TABLE kinds
                (kind INTEGER PRIMARY KEY, ttft, tpot, e2e, prompt, output, gaps)
        """)
        kinds = (kind_of_stream(kind, rng) for kind in range(KINDS))
        journal.executemany("INSERT INTO kinds VALUES (?, ?, ?, ?, ?, ?, ?)", kinds)
        step = MONTH_US // records
        journal.execute(
            INSERT, {"records": records, "start": now - MONTH_US, "step": step, "kinds": KINDS}
        )
        journal.commit()
        journal.execute("PRAGMA journal_mode = WAL")


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    before = os.times()
    yield
    after = os.times()
    cpu = after.children_user + after.children_system
    cpu -= before.children_user + before.children_system
    print(f"{what:<44} {after.elapsed - before.elapsed:6.1f} s, {cpu:6.1f} s of CPU", flush=True)


def report(tailwise: Path, site: Path, flags: str) -> list[int]:
    with timed(f"report {flags}"):
        command = [str(tailwise), "report", "--format", "json", *flags.split()]
        total = json.loads(subprocess.check_output(command, cwd=site))["total"]
    return [total[name] for name in SUMS]


def make_rollups(tailwise: Path, site: Path) -> None:
    (site / "tailwise.toml").write_text(CONFIG)
    command = [str(tailwise), "serve", "--config", "tailwise.toml"]
    with (
        timed("a gateway makes the rollups"),
        subprocess.Popen(command, cwd=site, stderr=subprocess.PIPE, text=True) as gateway,
    ):
        is_done = any("the rollups are up to date" in line for line in gateway.stderr or [])
        gateway.terminate()
    if not is_done:
        sys.exit("the gateway ended early")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tailwise", type=Path, default=ROOT / "target/release/tailwise")
    parser.add_argument("--records", type=int, default=10_000_000)
    options = parser.parse_args()
    tailwise = options.tailwise.resolve()
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        make_journal(site / "tailwise-data", options.records)
        of_records = report(tailwise, site, "--by backend")
        make_rollups(tailwise, site)
        for flags in ("--by backend", "--by tenant,month", "--by key,month", "--since 30d"):
            if (sums := report(tailwise, site, flags)) != of_records:
                sys.exit(f"the rollups give {sums}, and the records {of_records}")
        report(tailwise, site, "--since 28d --until 1d")


if __name__ == "__main__":
    main()
