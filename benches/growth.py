#!/usr/bin/env python3
"""Measures the gateway's CPU time and memory for a request of a usual size, and of ten times it."""

import argparse
import gzip
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rig.calls import chat, chat_body, split
from rig.compared import SETTLE_S
from rig.load import Loader, Server, build
from rig.processes import set_core_aside, unwind_on_sigterm
from rig.proxies import Tailwise, running
from rig.tables import number, print_table
from rig.usage import cpu_seconds, peak_megabytes

FACTOR = 10
TOKENS_A_MESSAGE = 30
OUTPUT_TOKEN_BYTES = len(" word")


@dataclass(frozen=True)
class Request:
    body: bytes
    output_tokens: int = 1
    headers: dict[str, str] = field(default_factory=dict)


def long_body(loader: Loader, size: int) -> Request:
    return Request(chat_body([loader.prose(size // 4)[:size]]))


def many_messages(loader: Loader, count: int) -> Request:
    return Request(chat_body(split(loader.prose(count * TOKENS_A_MESSAGE), count)))


def compressed(loader: Loader, size: int) -> Request:
    body = gzip.compress(long_body(loader, size).body, compresslevel=1)
    return Request(body, headers={"content_encoding": "gzip"})


def many_events(loader: Loader, count: int) -> Request:
    return Request(chat_body([loader.prose(16)], chunks=count, stream=True), count)


def long_event(loader: Loader, size: int) -> Request:
    tokens = size // OUTPUT_TOKEN_BYTES
    return Request(chat_body([loader.prose(16)], chunk_tokens=tokens, stream=True), tokens)


CASES: dict[str, tuple[str, int, Callable[[Loader, int], Request]]] = {
    "body": ("Bytes of body", 400_000, long_body),
    "messages": ("Messages", 1600, many_messages),
    "gzip": ("Bytes of body, sent as gzip", 400_000, compressed),
    "events": ("Streamed events", 4000, many_events),
    "event": ("Bytes in one event", 400_000, long_event),
}


def cost(gateway: Server, requests: list[Request]) -> tuple[float, float]:
    """Milliseconds of CPU for each request, and the megabytes that they add to the peak."""
    time.sleep(SETTLE_S)
    cpu, peak = cpu_seconds(gateway.pid), peak_megabytes(gateway.pid)
    for request in requests:
        chat(gateway, request.body, request.output_tokens, **request.headers)
    time.sleep(SETTLE_S)
    milliseconds = (cpu_seconds(gateway.pid) - cpu) * 1e3 / len(requests)
    return milliseconds, peak_megabytes(gateway.pid) - peak


def cells(usual: float, large: float) -> list[str]:
    return [number(usual), number(large), f"{large / usual:.1f}" if usual > 0 else "-"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="measure this instead of a new release build")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--requests", type=int, default=20, help="of each size (default 20)")
    parser.add_argument("--debug", action="store_true", help="make debug builds")
    args = parser.parse_args()
    if args.requests < 1:
        parser.error("--requests must be positive")

    gateway = Tailwise(args.binary.resolve() if args.binary else build("tailwise", not args.debug))
    loader = Loader(build("tailwise-load", not args.debug))
    core = set_core_aside()
    rows = []
    with loader.stubs(1) as backends:
        for label, usual, make in (CASES[name] for name in args.cases):
            costs = []
            for size in (usual, usual * FACTOR):
                requests = [make(loader, size) for _ in range(args.requests)]
                with running(gateway, backends, core) as server:
                    costs.append(cost(server, requests))
            cpu, memory = zip(*costs, strict=True)
            rows.append([label, f"{usual:,}", *cells(*cpu), *cells(*memory)])
    larger = [f"At {FACTOR} times", "Ratio"]
    print_table(["", "Usual size", "CPU, ms", *larger, "Added peak memory, MB", *larger], rows)


if __name__ == "__main__":
    unwind_on_sigterm()
    main()
