"""The measures that every proxy is put through."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from harness.bench.calls import chat, split
from harness.bench.load import Load, Loader, Server
from harness.bench.usage import cpu_seconds, peak_megabytes

WARM_UP_SHARE = 0.25
# Lets work that a proxy puts off, such as writing its journal, fall inside the measurement.
SETTLE_S = 0.25
CORE_USED = "Its core in use, %"
TURN = "100000-turn"
FIXED_LOADS = {
    f"{tokens}-{'reused' if reuse else 'new'}": Load(tokens, reuse=reuse, per_second=per_second)
    for tokens, per_second in ((256, 500), (8192, 200), (100_000, 20))
    for reuse in (False, True)
} | {"chunk": Load(chunks=200, gap_ms=2, stream=True, per_second=20)}
# A conversation has this many messages of 500 tokens, and a turn adds two of 100.
HISTORY_MESSAGES = 200
TURNS_A_SECOND = 20
CLOSED_LOADS = {"saturation": Load(), "ttft": Load(chunks=4, stream=True)}

Figures = dict[str, float]


@dataclass(frozen=True)
class Bench:
    loader: Loader
    backends: list[Server]
    core: int
    seconds: float
    # Below 1 for a debug build, which could not keep up.
    scale: float

    def scaled(self, load: Load) -> Load:
        return replace(load, per_second=load.per_second and round(load.per_second * self.scale))

    def cpu_microseconds(self, proxy: Server, load: Load) -> float:
        """For each request, or each chunk of a stream."""
        load = self.scaled(load)
        self.loader.send(proxy, replace(load, gap_ms=0), self.seconds * WARM_UP_SHARE)
        time.sleep(SETTLE_S * self.scale)
        before = cpu_seconds(proxy.pid)
        sent = self.loader.send(proxy, load, self.seconds)
        time.sleep(SETTLE_S * self.scale)
        units = sent.requests * (load.chunks if load.stream else 1)
        return (cpu_seconds(proxy.pid) - before) * 1e6 / units


def cpu(load: Load, bench: Bench, proxy: Server) -> Figures:
    request = f"{load.prompt_tokens:,} tokens, {'reused' if load.reuse else 'new'} connection"
    column = "Streamed chunk" if load.stream else request
    return {f"{column}, µs": bench.cpu_microseconds(proxy, load)}


def turn_cpu(bench: Bench, proxy: Server) -> Figures:
    """Goes on with a 100,000-token conversation."""
    count = math.ceil(TURNS_A_SECOND * bench.seconds * bench.scale)
    turns = [*split(bench.loader.prose(100_000), HISTORY_MESSAGES), "Go on."]
    further = split(bench.loader.prose(200 * count), 2 * count)
    chat(proxy, turns)
    time.sleep(SETTLE_S * bench.scale)
    before, began = cpu_seconds(proxy.pid), time.monotonic()
    for nth in range(1, count + 1):
        chat(proxy, turns + further[: 2 * nth])
        time.sleep(max(0, began + nth / TURNS_A_SECOND - time.monotonic()))
    time.sleep(SETTLE_S * bench.scale)
    used = (cpu_seconds(proxy.pid) - before) * 1e6 / count
    return {"A further turn at 100,000 tokens, new connection, µs": used}


def memory(_: Bench, proxy: Server) -> Figures:
    return {"Peak memory, MB": peak_megabytes(proxy.pid)}


def saturation(bench: Bench, proxy: Server) -> Figures:
    load = CLOSED_LOADS["saturation"]
    bench.loader.send(proxy, load, bench.seconds * WARM_UP_SHARE)
    before = cpu_seconds(proxy.pid)
    sent = bench.loader.send(proxy, load, bench.seconds)
    used = (cpu_seconds(proxy.pid) - before) / sent.seconds
    rate = sent.requests / sent.seconds
    return {
        "Saturated, requests/s": rate,
        CORE_USED: used * 100,
        "Requests for a second of its CPU": rate / used,
    }


def added_ttft(bench: Bench, proxy: Server) -> Figures:
    """At half of this proxy's own limit for short streams, less the same load sent directly."""
    flood = bench.loader.send(proxy, CLOSED_LOADS["ttft"], bench.seconds / 2)
    half = max(1, round(flood.requests / flood.seconds / 2))
    load = replace(CLOSED_LOADS["ttft"], per_second=half)
    direct = bench.loader.send(bench.backends[0], load, bench.seconds)
    relayed = bench.loader.send(proxy, load, bench.seconds)
    return {
        "Half of saturation, streams/s": half,
        "Added TTFT p50, µs": (relayed.ttft_p50_s - direct.ttft_p50_s) * 1e6,
        "Added TTFT p99, µs": (relayed.ttft_p99_s - direct.ttft_p99_s) * 1e6,
    }


# Memory is read before the floods, while each proxy has had the same requests.
COMPARED: dict[str, Callable[[Bench, Server], Figures]] = {
    **{name: partial(cpu, load) for name, load in FIXED_LOADS.items()},
    TURN: turn_cpu,
    "memory": memory,
    "saturation": saturation,
    "ttft": added_ttft,
}
