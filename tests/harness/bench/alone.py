"""The measures of the gateway alone. Each starts gateways of its own."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from harness.bench.calls import chat, split
from harness.bench.compared import FIXED_LOADS, SETTLE_S, Bench, Figures
from harness.bench.load import Load
from harness.bench.machine import raise_file_limit
from harness.bench.proxies import Tailwise, running
from harness.bench.usage import resident_megabytes
from harness.web import metrics

STREAMS = 10_000
SPARE_FILES = 200
PROMPTS = 1_000_000
PROMPTS_TIMEOUT_S = 600
STARTS = 5


def further_turn(bench: Bench, gateway: Tailwise) -> Figures:
    turns = split(bench.loader.prose(100_000), 41)
    reply, question = split(bench.loader.prose(200), 2)
    with running(gateway, bench.backends, bench.core) as server:

        def bytes_tokenized(turns: list[str]) -> float:
            before = metrics(server.admin_url).get("tailwise_tokenized_bytes_total", 0)
            chat(server, turns)
            time.sleep(SETTLE_S)
            return metrics(server.admin_url)["tailwise_tokenized_bytes_total"] - before

        first = bytes_tokenized([*turns, "I see.", "Go on."])
        further = bytes_tokenized([*turns, "I see.", "Go on.", reply, question])
    return {
        "Bytes tokenized for a 100,000-token conversation": first,
        f"Bytes tokenized for a further turn of {len(reply + question)} bytes": further,
    }


def stall(bench: Bench, gateway: Tailwise) -> Figures:
    streams = Load(chunks=100, gap_ms=5, stream=True, per_second=20)
    large = bench.scaled(Load(100_000, per_second=10))
    seconds = bench.seconds * 2
    with running(gateway, bench.backends, bench.core) as server, ThreadPoolExecutor() as pool:
        quiet = bench.loader.send(server, streams, seconds)
        arriving = pool.submit(bench.loader.send, server, large, seconds)
        disturbed = bench.loader.send(server, streams, seconds)
        arriving.result()
    label = f"Worst gap between chunks sent {streams.gap_ms} ms apart"
    return {
        f"{label}, ms": quiet.worst_gap_s * 1e3,
        f"{label}, while 100,000-token prompts arrive, ms": disturbed.worst_gap_s * 1e3,
    }


def open_streams(bench: Bench, gateway: Tailwise) -> Figures:
    # A stream takes two of the gateway's files.
    count = min(round(STREAMS * bench.scale**2), (raise_file_limit() - SPARE_FILES) // 2)
    # These streams stand still, so a latency target would rightly hold further ones back.
    patient = replace(gateway, slots=STREAMS, settings='slo = { ttft = "off", tpot = "off" }')
    with running(patient, bench.backends, bench.core) as server:
        before = resident_megabytes(server.pid)
        command = bench.loader.command("hold", server, streams=count)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            if not holder.stdout or not (line := holder.stdout.readline()):
                raise RuntimeError("the streams did not all open")
            grown = resident_megabytes(server.pid) - before
            gauges = metrics(server.admin_url).items()
    held = sum(value for name, value in gauges if name.startswith("tailwise_backend_in_flight"))
    if held != json.loads(line)["streams"]:
        raise RuntimeError(f"the gateway held {held:.0f} of {count} streams")
    return {f"Memory for each of {count:,} open streams, KB": grown * 1e3 / count}


def distinct_prompts(bench: Bench, gateway: Tailwise) -> Figures:
    load = Load(requests=round(PROMPTS * bench.scale**3 / 5))
    figures, sent = {}, 0
    with running(gateway, bench.backends, bench.core) as server:
        for _ in range(5):
            sent += bench.loader.send(server, load, PROMPTS_TIMEOUT_S).requests
            figures[f"Memory after {sent:,} distinct prompts, MB"] = resident_megabytes(server.pid)
    return figures


def start(bench: Bench, gateway: Tailwise) -> Figures:
    def seconds_to_reply() -> float:
        began = time.monotonic()
        with running(gateway, bench.backends, bench.core):
            return time.monotonic() - began

    median = statistics.median(seconds_to_reply() for _ in range(STARTS))
    return {"Start to first reply, ms": median * 1e3}


def many_backends(bench: Bench, gateway: Tailwise) -> Figures:
    """Over longer than the other measures, so that the backends' probes are counted fairly."""
    longer, costs = replace(bench, seconds=bench.seconds * 5), {}
    for count in (2, 256):
        with bench.loader.stubs(count) as stubs, running(gateway, stubs, bench.core) as server:
            costs[count] = longer.cpu_microseconds(server, FIXED_LOADS["256-reused"])
    figures = {f"CPU for a request with {count} backends, µs": it for count, it in costs.items()}
    return figures | {"The same, 256 backends over 2": costs[256] / costs[2]}


# Each with the contenders that it applies to.
ALONE: dict[str, tuple[Callable[[Bench, Tailwise], Figures], list[str]]] = {
    "turn": (further_turn, ["tailwise-gpt2"]),
    "stall": (stall, ["tailwise", "tailwise-gpt2"]),
    "streams": (open_streams, ["tailwise"]),
    "prompts": (distinct_prompts, ["tailwise"]),
    "start": (start, ["tailwise", "tailwise-gpt2"]),
    "backends": (many_backends, ["tailwise"]),
}
