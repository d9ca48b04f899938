#!/usr/bin/env python3
"""Checks that no client of three replicas notices while backends die, freeze and hang, Redis
restarts, other clients leave and configs change.

Exits 1 if a check fails.
"""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.bench.caps import check_caps, spans_logged
from harness.bench.checks import (
    Check,
    check_journals,
    check_memory,
    check_metrics,
    check_replies,
    conclude,
    some,
)
from harness.bench.havoc import MAX_UNHEALTHY, SIGNALS, Havoc, Victim
from harness.bench.machine import unwind_on_sigterm
from harness.bench.proxies import new_site, running_at
from harness.bench.trial import CAP, TENANTS, Capped, common_flags, programs, send_all
from harness.bench.usage import resident_megabytes
from harness.process import HOST, is_listening, reserved_ports, wait_for

REPLICAS = 3
# For the gateways to notice the last clients that left, and to hear of each other's last requests.
QUIET_S = 4
# With more, the journals' default size would delete records that the checks look for.
MAX_REQUESTS_IN_DEFAULT_JOURNALS = 3_000_000
# When Redis goes, one replica may hold a whole cap, and each of the others then takes its share.
CAP_WITHOUT_REDIS = CAP + (REPLICAS - 1) * (CAP // REPLICAS)


def run(args: argparse.Namespace, stack: contextlib.ExitStack) -> list[Check]:
    binary, loader = programs(args)
    enter = stack.enter_context
    folder = Path(enter(tempfile.TemporaryDirectory()))
    redis_port, *ports = enter(reserved_ports(1 + args.backends))
    flags = ("--bind", HOST, "--port", redis_port, "--save", "", "--dir", folder)
    redis = enter(Victim("redis-server", *flags))
    stub_logs = [folder / f"stub-{port}" for port in ports]
    stubs = [
        enter(Victim(loader.program, "stub", port, "--log", log))
        for port, log in zip(ports, stub_logs, strict=True)
    ]
    wait_for("Redis and the stubs", lambda: all(map(is_listening, (redis_port, *ports))), 60)

    settings = f'cluster.redis = "redis://{HOST}:{redis_port}"'
    if args.requests > MAX_REQUESTS_IN_DEFAULT_JOURNALS:
        settings += '\njournal.max_size = "16GiB"'
    gateway = Capped(binary, args.threads, settings=settings)
    sites = [enter(new_site(ports)) for _ in range(REPLICAS)]

    def good_config(rng: random.Random) -> str:
        return replace(gateway, tenants=TENANTS + rng.randint(0, 4)).config(sites[0])

    with contextlib.ExitStack() as running:
        servers = [running.enter_context(running_at(site, gateway, None)) for site in sites]
        files = (site.folder / "tailwise.toml" for site in sites)
        pids = {file: server.pid for file, server in zip(files, servers, strict=True)}
        havoc = Havoc(stubs, redis, pids, good_config, random.Random(args.seed))
        memory: list[list[float]] = [[] for _ in servers]

        def each_tick() -> None:
            havoc.step()
            for samples, server in zip(memory, servers, strict=True):
                samples.append(resident_megabytes(server.pid))

        tally = send_all(args, loader, servers, each_tick)
        time.sleep(QUIET_S)
        gauges = check_metrics(servers)

    if args.keep:
        for nth, site in enumerate(sites):
            shutil.copytree(site.folder, args.keep / f"replica-{nth}", dirs_exist_ok=True)
    outages = spans_logged((site.folder / "log" for site in sites), "no Redis", "Redis is back")
    faults = (*SIGNALS, "Redis restarts")
    return [
        *(some(kind[0].upper() + kind[1:], havoc.done[kind]) for kind in faults),
        *check_replies(tally),
        *check_caps(stub_logs, outages, "without Redis", CAP_WITHOUT_REDIS),
        *check_journals([site.folder / "journal.db" for site in sites], args.requests, tally),
        *gauges,
        *(check_memory(f"replica {nth}", samples) for nth, samples in enumerate(memory)),
    ]


def main() -> None:
    parser = common_flags(__doc__, requests=10_000_000)
    parser.add_argument("--backends", type=int, default=4, help="(default 4)")
    parser.add_argument("--seed", type=int, default=0, help="of the faults' targets and lengths")
    args = parser.parse_args()
    if args.backends < MAX_UNHEALTHY + 2:
        parser.error(f"it needs {MAX_UNHEALTHY + 2} backends, so that a healthy one has room")
    with contextlib.ExitStack() as stack:
        checks = run(args, stack)
    conclude(checks)


if __name__ == "__main__":
    unwind_on_sigterm()
    main()
