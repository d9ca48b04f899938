#!/usr/bin/env python3
"""Compares the prefix index with what real vLLM servers cache, and prices its errors.

Run it with the Python of vLLM's environment, which has the libraries that read KV events.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import sys
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec  # type: ignore[import-not-found]
import zmq  # type: ignore[import-not-found]

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import ROOT
from harness.bench.tables import print_table
from harness.engine import MODEL, Engine
from harness.gateway import Gateway
from harness.process import wait_for
from harness.web import metrics, page, send

# The emulator's `vllm-4090`, with a quarter of its memory so that a short run fills it many times.
SPEED = {
    "base_ms": 5.65,
    "per_sequence_ms": 0.10,
    "per_1k_context_ms": 0.057,
    "prefill_tokens_per_s": 9000,
}
SIZES = {"KV_TOKENS": 65_536, "CTX": 16_384, "SLOTS": 256}
STEP_TOKENS = 2048
# As in timed_worker.py.
DOUBLING_DEPTH_TOKENS = 32_000
BLOCK_TOKENS = 64
# The engine caches whole blocks, and the gateway estimates tokens from bytes.
TOLERANCE_TOKENS = 4 * BLOCK_TOKENS
# An engine publishes a step's events well within this.
EVENTS_QUIET_MS = 1000
# Each is one token.
WORDS = ["the", "old", "man", "saw", "a", "red", "boat", "and", "sea", "dog", "ran", "far"]
REPLY_TOKENS = (40, 120)


@dataclass(frozen=True)
class Traffic:
    """A pair is the range of a uniform draw. A message fills a block, so that it has an event."""

    system_tokens: int
    opening_tokens: tuple[int, int]
    message_tokens: tuple[int, int]
    turns: tuple[int, int]
    pause_s: tuple[float, float]
    names_sessions: bool


AGENTS = Traffic(1000, (1000, 3000), (200, 1000), (6, 12), (0.5, 1.5), names_sessions=True)
# Too slow to be taken for agents, so no turn is held.
CHAT = Traffic(200, (500, 3500), (100, 500), (3, 9), (4, 12), names_sessions=False)


@dataclass(frozen=True)
class Case:
    """Its clients are counted for each engine. The outside ones go straight to theirs."""

    traffic: Traffic
    clients: int
    outside_clients: int = 0


CASES = {
    "agents-fit": Case(AGENTS, 6),
    "agents-pressure": Case(AGENTS, 16),
    "agents-outside": Case(AGENTS, 13, 3),
    "chat-outside": Case(CHAT, 21, 7),
}


@dataclass
class Turn:
    # The engine puts this on the KV events that the turn causes.
    tag: str
    # None if it went around the gateway.
    request_id: str | None
    prompt_tokens: int
    output_tokens: int
    reported_cached: int | None
    # What its conversation's earlier turns had computed.
    reusable_tokens: int


class TimedVllm(Engine):
    def __init__(self, folder: Path, reports_hits: bool) -> None:
        endpoint = f"ipc://{folder}/{uuid.uuid4().hex[:8]}"
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
        super().__init__(
            "vllm-timed",
            folder,
            f"--additional-config={json.dumps(SPEED)}",
            f"--max-num-batched-tokens={STEP_TOKENS}",
            f"--kv-events-config={json.dumps(events)}",
            *(["--enable-prompt-tokens-details"] if reports_hits else []),
            # These give it /reset_prefix_cache, and the same block hashes as the other engines.
            VLLM_SERVER_DEV_MODE=1,
            PYTHONHASHSEED=0,
            **SIZES,
        )
        self.batches_read = 0
        self.subscriber = zmq.Context.instance().socket(zmq.SUB)
        # No limit, since a run's events are read only after it.
        self.subscriber.set_hwm(0)
        self.subscriber.subscribe(b"")
        self.subscriber.connect(endpoint)

    def events(self) -> Iterator[tuple[float, dict[str, Any]]]:
        """Those not yet read, each with its Unix time."""
        while self.subscriber.poll(EVENTS_QUIET_MS):
            _, sequence, payload = self.subscriber.recv_multipart()
            if int.from_bytes(sequence) != self.batches_read:
                sys.exit(f"batch {self.batches_read} of the KV events of {self.url} was lost")
            self.batches_read += 1
            at, events, *_ = msgspec.msgpack.decode(payload)
            yield from ((at, event) for event in events)

    def reset(self) -> None:
        """It refuses while the last run's requests hold blocks."""
        self.wait_until(lambda: json.loads(page(f"{self.url}/reset_prefix_cache", {}))["success"])
        list(self.events())


class Caches:
    """What each engine held and when, by its KV events."""

    def __init__(self, engines: Sequence[TimedVllm]) -> None:
        self.parents: dict[int, int | None] = {}
        # By tag: the engine that served a turn, the last block that it hit, and its last of all.
        self.served_by: dict[str, int] = {}
        self.last_hit: dict[str, int | None] = {}
        self.last_stored: dict[str, int] = {}
        # For each engine and block, the times at which it gained or lost a copy.
        self.changes: list[dict[int, list[tuple[float, int]]]] = [{} for _ in engines]
        for nth, engine in enumerate(engines):
            for at, event in engine.events():
                is_stored = event["type"] == "BlockStored"
                for block in event.get("block_hashes", []):
                    self.changes[nth].setdefault(block, []).append((at, 1 if is_stored else -1))
                if is_stored:
                    tag, blocks = event["session_id"], event["block_hashes"]
                    parent = event["parent_block_hash"]
                    self.parents.update(zip(blocks, [parent, *blocks], strict=False))
                    self.served_by[tag], self.last_stored[tag] = nth, blocks[-1]
                    self.last_hit.setdefault(tag, parent)

    def prefix(self, last: int | None) -> list[int]:
        blocks = []
        while last is not None:
            blocks.append(last)
            last = self.parents[last]
        return blocks[::-1]

    def hit_tokens(self, turn: Turn) -> int:
        """A request's first new block follows the last one that it found cached."""
        tokens = len(self.prefix(self.last_hit[turn.tag])) * BLOCK_TOKENS
        if turn.reported_cached not in (None, tokens):
            sys.exit(f"the KV events show a hit of {tokens} tokens for {turn}")
        return tokens

    def held_tokens(self, turn: Turn, engine: int, at: float) -> int:
        def is_held(block: int) -> bool:
            changes = self.changes[engine].get(block, [])
            return sum(change for when, change in changes if when <= at) > 0

        blocks = self.prefix(self.last_stored[turn.tag])
        return len(list(itertools.takewhile(is_held, blocks))) * BLOCK_TOKENS


@dataclass
class Clients:
    """Each waits for its reply and pauses before its next turn."""

    traffic: Traffic
    turns: list[Turn] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    stop: threading.Event = field(default_factory=threading.Event)

    def run(self, url: str, rng: random.Random) -> None:
        # The first conversation is joined part of the way through, so the clients are out of step.
        progress = rng.random()
        self.stop.wait(rng.uniform(0, self.traffic.pause_s[1]))
        try:
            while not self.stop.is_set():
                self.converse(url, rng, progress)
                progress = 0
        except (OSError, http.client.HTTPException):
            # The gateway is ended with turns still waiting in it.
            if not self.stop.is_set():
                raise

    def converse(self, url: str, rng: random.Random, progress: float) -> None:
        traffic, session, reusable = self.traffic, uuid.uuid4().hex, 0
        messages = [{"role": "system", "content": text(random.Random(0), traffic.system_tokens)}]
        lengths = [rng.randint(*traffic.message_tokens) for _ in range(rng.randint(*traffic.turns))]
        lengths[0] = rng.randint(*traffic.opening_tokens)
        joined = int(progress * len(lengths)) + 1
        for length in [sum(lengths[:joined]), *lengths[joined:]]:
            content = f"{text(rng, length)} [[tokens={rng.randint(*REPLY_TOKENS)}]]"
            messages.append({"role": "user", "content": content})
            tag = uuid.uuid4().hex
            body = {
                "model": MODEL,
                "messages": messages,
                "stream": True,
                "stream_options": {"include_usage": True},
                "vllm_xargs": {"session_id": tag},
            } | ({"prompt_cache_key": session} if traffic.names_sessions else {})
            with send(f"{url}/v1/chat/completions", body) as reply:
                lines = reply.read().decode().splitlines()
            chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            usage = chunks[-1].get("usage") if chunks else None
            if usage is None:
                self.refusals.append(f"{reply.status}: {lines[-2:]}")
                self.stop.wait(traffic.pause_s[1])
                return
            prompt, output = usage["prompt_tokens"], usage["completion_tokens"]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.turns.append(
                Turn(tag, reply.getheader("x-request-id"), prompt, output, cached, reusable)
            )
            # The reply's last token is never computed.
            reusable = (prompt + output - 1) // BLOCK_TOKENS * BLOCK_TOKENS
            deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
            answer = "".join(delta.get("content") or "" for delta in deltas)
            messages.append({"role": "assistant", "content": answer})
            if self.stop.wait(rng.uniform(*traffic.pause_s)):
                return


def text(rng: random.Random, tokens: int) -> str:
    return " ".join(rng.choices(WORDS, k=tokens))


def prefill_ms(start: int, end: int) -> float:
    """The worker's time for the tokens from one depth to another; zero if there are none."""
    slowness = 1 + (start + end) / 2 / DOUBLING_DEPTH_TOKENS
    return 1000 * max(end - start, 0) * slowness / SPEED["prefill_tokens_per_s"]


def decode_ms(turn: Turn) -> float:
    """Without the steps' base time, which a batch shares."""
    context = turn.prompt_tokens + turn.output_tokens / 2
    step_ms = SPEED["per_sequence_ms"] + SPEED["per_1k_context_ms"] * context / 1000
    return (turn.output_tokens - 1) * step_ms


def tally(turn: Turn, record: dict[str, Any] | None, caches: Caches) -> dict[str, float]:
    """One turn's part of each sum. An outside turn has no record."""
    hit = caches.hit_tokens(turn)
    work_ms = prefill_ms(hit, turn.prompt_tokens) + decode_ms(turn)
    if record is None:
        return {"outside_turns": 1, "busy_ms": work_ms}
    # Without a tokenizer, the gateway's count of the whole prompt is an estimate too.
    share = record["predicted_cached_tokens"] / record["predicted_prompt_tokens"]
    expected = round(share * turn.prompt_tokens)
    too_high, too_low = expected - hit > TOLERANCE_TOKENS, hit - expected > TOLERANCE_TOKENS
    sent_at = (record["arrived_at_us"] + record["dispatched_after_us"]) / 1e6
    held = [caches.held_tokens(turn, nth, sent_at) for nth in range(len(caches.changes))]
    held_there = held[caches.served_by[turn.tag]]
    return {
        "turns": 1,
        "busy_ms": work_ms,
        "prompt_tokens": turn.prompt_tokens,
        "hit_tokens": hit,
        "too_high": too_high,
        "too_high_tokens": too_high * (expected - hit),
        "too_low": too_low,
        "too_low_tokens": too_low * (hit - expected),
        "elsewhere_ms": prefill_ms(held_there, max(held)),
        "unexpected_ms": too_high * prefill_ms(hit, expected),
        # The rest was evicted while the turn waited in the engine, which no event foretells.
        "foreseeable_ms": too_high * prefill_ms(max(hit, held_there), expected),
        "repeated_ms": prefill_ms(hit, turn.reusable_tokens),
    }


def measure(
    engines: Sequence[TimedVllm], case: Case, seed: int, args: argparse.Namespace
) -> dict[str, float]:
    """The sums of one run on empty caches and a new gateway."""

    def steps() -> int:
        return sum(engine.metric("vllm:iteration_tokens_total_count") for engine in engines)

    def wait_for_turns(count: int) -> tuple[int, int]:
        def is_done() -> bool:
            for ended in (client for client in running if client.done()):
                ended.result()
            sizes.extend(
                tokens / SIZES["KV_TOKENS"]
                for series, tokens in metrics(gateway.admin_url).items()
                if series.startswith("tailwise_backend_cache_tokens")
            )
            return len(clients.turns) >= count

        wait_for(f"{count} turns", is_done, poll_s=1)
        return len(clients.turns), steps()

    def journal() -> dict[str, dict[str, Any]] | None:
        rows = {row["id"]: row for row in gateway.records(1)}
        return rows if all(turn.request_id in rows for turn in turns if turn.request_id) else None

    for engine in engines:
        engine.reset()
    clients = Clients(case.traffic)
    sizes: list[float] = []
    backends = [f"--backend={engine.url}" for engine in engines]
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor((case.clients + case.outside_clients) * len(engines)) as threads,
        Gateway(Path(folder), *backends, binary=args.binary) as gateway,
        contextlib.ExitStack() as at_end,
    ):
        at_end.callback(clients.stop.set)
        gateway.wait_until_ready(backends=len(engines))
        urls = [gateway.url] * case.clients * len(engines)
        urls += [engine.url for engine in engines] * case.outside_clients
        running = [
            threads.submit(clients.run, url, random.Random(f"{seed} {nth}"))
            for nth, url in enumerate(urls)
        ]
        first, steps_before = wait_for_turns(args.turns // 4)
        last, steps_after = wait_for_turns(args.turns)
        clients.stop.set()
        turns, refusals = clients.turns[first:last], list(clients.refusals)
        records = wait_for("the turns' records", journal)
    if refusals:
        print(f"{len(refusals)} turns failed, the first with {refusals[0]}", file=sys.stderr)
    caches = Caches(engines)
    sums: dict[str, float] = defaultdict(float, least_size=min(sizes), most_size=max(sizes))
    sums["busy_ms"] = (steps_after - steps_before) * SPEED["base_ms"]
    for turn in turns:
        record = records[turn.request_id] if turn.request_id else None
        for name, part in tally(turn, record, caches).items():
            sums[name] += part
    return sums


def figures(sums: dict[str, float]) -> dict[str, str]:
    def errors(way: str) -> str:
        mean = sums[f"{way}_tokens"] / max(sums[way], 1)
        return f"{sums[way] / sums['turns']:.1%} by {mean:,.0f}"

    def of_busy(name: str) -> str:
        return f"{sums[name] / sums['busy_ms']:.1%}"

    all_turns = sums["turns"] + sums["outside_turns"]
    return {
        "Outside turns": f"{sums['outside_turns'] / all_turns:.0%}",
        "Cache hits": f"{sums['hit_tokens'] / sums['prompt_tokens']:.0%}",
        "Too high, tokens": errors("too_high"),
        "Too low, tokens": errors("too_low"),
        "Held elsewhere": of_busy("elsewhere_ms"),
        "Unexpected prefill": of_busy("unexpected_ms"),
        "Gone when sent": of_busy("foreseeable_ms"),
        "Repeated prefill": of_busy("repeated_ms"),
        "Busy ms a turn": f"{sums['busy_ms'] / all_turns:.0f}",
        "Learnt cache size": f"{sums['least_size']:.0%} to {sums['most_size']:.0%}",
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--binary", type=Path, default=ROOT / "target/release/tailwise")
    arguments.add_argument("--engines", type=int, default=2)
    arguments.add_argument("--turns", type=int, default=400, help="a quarter are warm-up")
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = arguments.parse_args()
    rows = []
    for reports_hits in (True, False):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            engines = [
                stack.enter_context(TimedVllm(Path(folder), reports_hits))
                for _ in range(args.engines)
            ]
            for engine in engines:
                engine.wait_until_ready()
            for name, seed in itertools.product(args.cases, args.seeds):
                row = {"Case": name, "Hits reported": str(reports_hits), "Seed": str(seed)}
                rows.append(row | figures(measure(engines, CASES[name], seed, args)))
                print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    print_table(list(rows[0]), (list(row.values()) for row in rows))


if __name__ == "__main__":
    main()
