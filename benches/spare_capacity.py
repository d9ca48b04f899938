#!/usr/bin/env python3
"""Measures spill and batch work over HTTP, on an emulated fleet and with default settings."""

import argparse
import contextlib
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import ROOT
from harness.bench.checks import Check, conclude
from harness.bench.machine import raise_file_limit, unwind_on_sigterm
from harness.gateway import Gateway
from harness.process import HOST, run, start

FLEET = ("vllm-4090", "vllm-l40s")
HOSTED = "vllm-h100"
MODEL = "emulated"
# The least and most tokens. Long prompts fill the fleet with few requests, which spares the CPU.
INPUT, OUTPUT = (512, 3072), (32, 96)
WORDS = ["the", "old", "man", "saw", "a", "red", "boat", "and", "sea", "dog", "ran", "far"]
# Over twice what the fleet can serve, so that a batch never runs out.
BATCH_LINES_PER_S = 30
# Throughput is counted from this long after a load begins, when the engines have filled.
RAMP_S = 8
# The gateway writes its journal a little later than it answers.
JOURNAL_LAG_S = 2
# Capacity is the first of these shares of the saturated rate at which the SLO holds.
SHARES_TRIED = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5)
ATTAINMENT = 0.99
# So many clients keep an engine full, and so many requests make its start and end count for little.
SATURATING = {"concurrency": 32, "requests": 160}
SPILL = """
backends.paid = {{ url = "{url}", engine = "hosted" }}
models.cloud.backends.paid = "{model}"
models.{model}.spill = "cloud"
"""

Record = dict[str, Any]


@dataclass(frozen=True)
class Period:
    """Its ends are in seconds since 1970."""

    begins: float
    ends: float

    def throughput(self, records: list[Record]) -> float:
        """Tokens a second, in and out, of the requests that finished within it."""
        finished = [
            it["prompt_tokens"] + it["output_tokens"]
            for it in records
            if it["outcome"] == "ok"
            and self.begins <= (it["arrived_at_us"] + it["e2e_us"]) / 1e6 < self.ends
        ]
        return float(sum(finished)) / (self.ends - self.begins)


@dataclass(frozen=True)
class Bench:
    binary: Path
    folder: Path
    seconds: float
    seed: int

    @contextlib.contextmanager
    def engines(self, *profiles: str) -> Iterator[list[str]]:
        flags = [f"--listen={HOST}:0", *(f"--profile={name}" for name in profiles)]
        with start(self.binary, "emulate", *flags, cwd=self.folder) as emulator:
            yield re.findall(r"http://\S+", emulator.logged(r"tailwise serve (?s:.*)\n")[0])

    @contextlib.contextmanager
    def gateway(self, fleet: list[str], hosted: str | None = None) -> Iterator[Gateway]:
        """A new one, which knows nothing of the fleet."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        lines = [f'backends.own{nth}.url = "{url}"' for nth, url in enumerate(fleet)]
        if hosted:
            lines.append(SPILL.format(url=hosted, model=MODEL))
        config = folder / "tailwise.toml"
        config.write_text("\n".join(lines))
        with Gateway(folder, "--config", config, binary=self.binary) as gateway:
            gateway.wait_until_ready(backends=len(fleet) + bool(hosted))
            yield gateway

    @contextlib.contextmanager
    def batch(self, gateway: Gateway) -> Iterator[None]:
        rng, folder = random.Random(self.seed), Path(tempfile.mkdtemp(dir=self.folder))
        with (folder / "in.jsonl").open("w") as file:
            for nth in range(round(BATCH_LINES_PER_S * (self.seconds + RAMP_S))):
                # New text in every run, or the engines would have it cached.
                prompt = " ".join(random.choices(WORDS, k=rng.randint(*INPUT)))
                messages = [{"role": "user", "content": prompt}]
                body = {"model": MODEL, "messages": messages, "max_tokens": rng.randint(*OUTPUT)}
                line = {"custom_id": nth, "url": "/v1/chat/completions", "body": body}
                print(json.dumps(line), file=file)
        flags = ("--url", gateway.url, "--out", "out.jsonl")
        with start(self.binary, "batch", "in.jsonl", *flags, cwd=folder) as batch:
            batch.wait_until(lambda: gateway.metric("tailwise_backend_in_flight"))
            yield
            if batch.child.poll() is not None:
                sys.exit(f"the batch ended too soon:\n{batch.log()}")

    def figures(self, url: str, **load: object) -> Any:
        """Of one run of `tailwise bench`."""
        flags = load | {
            "url": url,
            "model": MODEL,
            "input": "{}..{}".format(*INPUT),
            "output": "{}..{}".format(*OUTPUT),
            "repeats": 1,
            "warm-up": 0,
            "seed": self.seed,
            "format": "json",
        }
        words = (f"--{name}={value}" for name, value in flags.items())
        printed = run(self.binary, "bench", *words, cwd=Path(tempfile.mkdtemp(dir=self.folder)))
        return json.loads(printed)["targets"][0]["points"][0]["figures"]

    def offer(self, gateway: Gateway, rate: float) -> tuple[float, list[Record]]:
        """Streams at that rate. Returns the attainment that the clients saw, and their records."""
        requests, began = round(rate * self.seconds), time.time()
        figures = self.figures(gateway.url, rate=f"{rate:.2f}", requests=requests)
        attainment = figures["slo_attainment"]
        print(f"{requests} requests at {rate:.1f} a second: {attainment:.1%} met", file=sys.stderr)
        time.sleep(JOURNAL_LAG_S)
        records = [it for it in gateway.records(1) if it["arrived_at_us"] / 1e6 >= began]
        return attainment, [it for it in records if it["streamed"]]


def mean_tokens(records: list[Record]) -> float:
    served = [it["prompt_tokens"] + it["output_tokens"] for it in records if it["outcome"] == "ok"]
    return float(sum(served)) / len(served)


def while_arriving(records: list[Record]) -> Period:
    return Period(records[0]["arrived_at_us"] / 1e6 + RAMP_S, records[-1]["arrived_at_us"] / 1e6)


def saturate(bench: Bench, fleet: list[str]) -> tuple[float, float]:
    """The most that the engines serve in a second with no gateway: requests, and tokens."""
    with ThreadPoolExecutor() as pool:
        engines = list(pool.map(lambda url: bench.figures(url, **SATURATING), fleet))
    requests = tokens = 0.0
    for it in engines:
        rate = it["output_tokens_per_s"] / it["mean_output_tokens"]
        requests += rate
        tokens += rate * (it["mean_prompt_tokens"] + it["mean_output_tokens"])
    return requests, tokens


def find_capacity(bench: Bench, gateway: Gateway, saturated: float) -> float:
    for share in SHARES_TRIED:
        if bench.offer(gateway, share * saturated)[0] >= ATTAINMENT:
            return share * saturated
    sys.exit("the fleet held the SLO at no rate that was tried; is this machine busy?")


def at_least(label: str, found: float, least: float) -> Check:
    return Check(f"{label}, at least {least:.0%}", f"{found:.1%}", found >= least)


def check_spill(bench: Bench, fleet: list[str], capacity: float) -> list[Check]:
    with bench.engines(HOSTED) as [hosted], bench.gateway(fleet, hosted) as gateway:
        _, trough = bench.offer(gateway, capacity / 2)
        attainment, peak = bench.offer(gateway, capacity * 1.5)
    in_trough = sum(it["model"] != MODEL for it in trough) / len(trough)
    kept = [it for it in peak if it["model"] == MODEL]
    print(f"{len(peak) - len(kept)} of them spilled", file=sys.stderr)
    work = while_arriving(peak).throughput(kept) / mean_tokens(peak) / capacity
    return [
        Check("Spilled at half of capacity, under 1%", f"{in_trough:.1%}", in_trough < 0.01),
        at_least("Attainment at 1.5 times capacity, with spill", attainment, ATTAINMENT),
        at_least("The fleet's work then, of its capacity", work, 0.9),
    ]


def check_batch(
    bench: Bench, gateway: Gateway, kind: str, capacity: float, most: float
) -> list[Check]:
    """`most` is the tokens a second of the saturated fleet."""
    with bench.batch(gateway):
        time.sleep(RAMP_S)
        attainment, interactive = bench.offer(gateway, capacity / 2)
        batch = [it for it in gateway.records(1) if not it["streamed"]]
        print(f"{gateway.metric('tailwise_batch_preemptions_total')} preempted", file=sys.stderr)
    share = while_arriving(interactive).throughput(batch) / (most / 2)
    return [
        at_least(f"A batch beside half of capacity, of the idle half ({kind} gateway)", share, 0.7),
        at_least(f"Interactive attainment beside it ({kind} gateway)", attainment, ATTAINMENT),
    ]


def measure(bench: Bench, fleet: list[str], capacity: float | None) -> list[Check]:
    saturated, most = saturate(bench, fleet)
    print(f"Emulated {' and '.join(FLEET)}, saturated: {most:,.0f} tokens a second.")
    with bench.gateway(fleet) as gateway:
        # It learns how fast the fleet is, so that the search does not judge a cold gateway.
        bench.offer(gateway, saturated / 2)
        capacity = capacity or find_capacity(bench, gateway, saturated)
        print(f"Capacity: {capacity:.1f} of those {saturated:.1f} requests a second.\n", flush=True)
        checks = check_batch(bench, gateway, "warm", capacity, most)
    # The batch is all that this one has seen when the interactive load begins.
    with bench.gateway(fleet) as gateway:
        checks += check_batch(bench, gateway, "cold", capacity, most)
    return check_spill(bench, fleet, capacity) + checks


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--binary", type=Path, default=ROOT / "target/release/tailwise")
    arguments.add_argument("--seconds", type=float, default=30, help="of each load")
    arguments.add_argument("--capacity", type=float, help="requests a second, in place of a search")
    arguments.add_argument("--seed", type=int, default=0, help="of lengths and arrivals")
    args = arguments.parse_args()
    if args.seconds < 2 * RAMP_S:
        arguments.error(f"--seconds must be at least {2 * RAMP_S}")
    unwind_on_sigterm()
    raise_file_limit()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.binary.resolve(), Path(folder), args.seconds, args.seed)
        with bench.engines(*FLEET) as fleet:
            checks = measure(bench, fleet, args.capacity)
    conclude(checks)


if __name__ == "__main__":
    main()
