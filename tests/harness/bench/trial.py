"""What the chaos run and the upgrade run share: the config, the clients and their flags."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.bench.load import Loader, Server, build
from harness.bench.machine import raise_file_limit
from harness.bench.proxies import Site, Tailwise

CLIENTS = 512
TICK_S = 0.1
# Time to find a frozen backend down and then a hung one overdue. The long outages outlast it.
PATIENCE_S = 25
TENANTS = 16
# Of the first tenant and the first backend. Three replicas can split it while Redis is down.
CAP = 3


@dataclass(frozen=True)
class Capped(Tailwise):
    """Default settings, but for one tenant with a cap and one backend with known slots."""

    threads: int | None = None
    tenants: int = TENANTS

    def config(self, site: Site) -> str:
        lines = [self.settings]
        lines += [f'backends.stub{nth}.url = "http://{it}"' for nth, it in enumerate(site.backends)]
        lines += [f'tenants.t{nth}.keys = ["key-{nth}"]' for nth in range(self.tenants)]
        lines += [f"tenants.t0.max_concurrency = {CAP}", f"backends.stub0.slots = {CAP}"]
        # It sends more than its cap can carry, and a long queue would outlast a client's patience.
        lines += [f"tenants.t0.max_queue = {CAP}"]
        return "\n".join(lines)


def common_flags(description: str | None, requests: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--binary", type=Path, help="check this instead of a new release build")
    add("--loader", type=Path, help="use this instead of a new build of benches/load")
    add("--requests", type=int, default=requests, help=f"(default {requests:,})")
    add("--per-second", type=int, default=5000, help=f"while under {CLIENTS} are open (5,000)")
    add("--max-gap-ms", type=int, default=10, help="between a reply's chunks (default 10)")
    add("--threads", type=int, help="of each gateway")
    add("--keep", type=Path, help="copy the logs and journals to this folder")
    add("--debug", action="store_true", help="make debug builds")
    return parser


def programs(args: argparse.Namespace) -> tuple[Path, Loader]:
    if min(args.requests, args.per_second) < 1:
        sys.exit("it needs a request and a rate")
    raise_file_limit()
    binary = args.binary.resolve() if args.binary else build("tailwise", not args.debug)
    loader = args.loader.resolve() if args.loader else build("tailwise-load", not args.debug)
    return binary, Loader(loader)


def send_all(
    args: argparse.Namespace, loader: Loader, gateways: list[Server], each_tick: Callable[[], None]
) -> Any:
    """Returns the clients' tally."""
    load = {it: getattr(args, it) for it in ("requests", "per_second", "max_gap_ms")}
    command = loader.command("chaos", gateways[0], clients=CLIENTS, patience_s=PATIENCE_S, **load)
    command += [f"--port={it.port}" for it in gateways[1:]]
    began = time.monotonic()
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as clients:
        try:
            while clients.poll() is None:
                each_tick()
                time.sleep(TICK_S)
        finally:
            clients.kill()
        if clients.returncode:
            sys.exit("the load generator failed")
        output.seek(0)
        tally = json.load(output)
    capped, seconds = tally["endings"].get("Capped", 0), time.monotonic() - began
    print(f"{args.requests:,} requests in {seconds:.0f} s; {capped:,} met their tenant's cap.\n")
    return tally
