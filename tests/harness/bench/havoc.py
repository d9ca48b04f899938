"""The faults of a chaos run: backends that die, freeze and hang, a Redis that restarts, and
configs that keep changing."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness.bench.trial import PATIENCE_S

SIGNALS = {"kills": signal.SIGKILL, "freezes": signal.SIGSTOP, "hangs": signal.SIGUSR1}
# A backend counts as healthy once the gateways have had this long to see it return.
RECOVERY_S = 3
# A request has three attempts by default, so its last can always find a healthy backend.
MAX_UNHEALTHY = 2
SHORT_OUTAGE_S = (0.2, 4)
# A client that the gateway leaves on such a backend gives up before it returns.
LONG_OUTAGE_S = PATIENCE_S + 3
# Of the freezes and of the hangs, starting with the first.
LONG_OUTAGE_EVERY = 4
BETWEEN_FAULTS_S = (0.3, 2)
REDIS_OUTAGE_S = (0.2, 3)
BETWEEN_REDIS_RESTARTS_S = (10, 20)
# Over the half second for which a changed file must stand.
BETWEEN_RELOADS_S = (1, 3)
BREAKAGES = ("\n[unfinished", "\nno_such_key = 1", '\nbackends.bad.url = "nowhere"')


class Victim:
    """A stub or a Redis, for the length of a `with` block."""

    def __init__(self, *command: object) -> None:
        self.command = [str(word) for word in command]
        self.process = self.spawn()
        self.fault: signal.Signals | None = None
        self.returns_at = self.healthy_at = 0.0

    def __enter__(self) -> "Victim":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def spawn(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self.command, stdout=subprocess.DEVNULL)

    def is_healthy(self, now: float) -> bool:
        return self.fault is None and now >= self.healthy_at

    def strike(self, fault: signal.Signals, until: float) -> None:
        self.process.send_signal(fault)
        self.fault, self.returns_at = fault, until

    def restore_if_due(self, now: float) -> None:
        if self.fault is None or now < self.returns_at:
            return
        if self.fault == signal.SIGSTOP:
            self.process.send_signal(signal.SIGCONT)
        else:
            self.__exit__()
            self.process = self.spawn()
        self.fault, self.healthy_at = None, now + RECOVERY_S


@dataclass
class Havoc:
    stubs: list[Victim]
    redis: Victim
    # Each gateway's process, by its config file.
    gateways: dict[Path, int]
    good_config: Callable[[random.Random], str]
    rng: random.Random
    done: Counter[str] = field(default_factory=Counter)
    next_fault_at: float = field(default_factory=lambda: time.monotonic() + 1)
    next_redis_restart_at: float = field(default_factory=lambda: time.monotonic() + 10)
    next_reload_at: float = 0

    def step(self) -> None:
        now = time.monotonic()
        for victim in (*self.stubs, self.redis):
            victim.restore_if_due(now)
        healthy = [stub for stub in self.stubs if stub.is_healthy(now)]
        if now >= self.next_fault_at and len(self.stubs) - len(healthy) < MAX_UNHEALTHY:
            self.strike(self.rng.choice(healthy), now)
            self.next_fault_at = now + self.rng.uniform(*BETWEEN_FAULTS_S)
        if now >= self.next_redis_restart_at:
            self.redis.strike(signal.SIGKILL, now + self.rng.uniform(*REDIS_OUTAGE_S))
            self.done["Redis restarts"] += 1
            self.next_redis_restart_at = now + self.rng.uniform(*BETWEEN_REDIS_RESTARTS_S)
        if now >= self.next_reload_at:
            self.reload(broken=self.done["good configs"] > self.done["broken configs"])
            self.next_reload_at = now + self.rng.uniform(*BETWEEN_RELOADS_S)

    def strike(self, stub: Victim, now: float) -> None:
        kind = min(SIGNALS, key=self.done.__getitem__)
        is_long = kind != "kills" and self.done[kind] % LONG_OUTAGE_EVERY == 0
        outage = LONG_OUTAGE_S if is_long else self.rng.uniform(*SHORT_OUTAGE_S)
        stub.strike(SIGNALS[kind], now + outage)
        self.done[kind] += 1

    def reload(self, broken: bool) -> None:
        text = self.good_config(self.rng) + (self.rng.choice(BREAKAGES) * broken)
        for file, pid in self.gateways.items():
            draft = file.with_suffix(".new")
            draft.write_text(text)
            draft.replace(file)
            os.kill(pid, signal.SIGHUP)
        self.done["broken configs" if broken else "good configs"] += 1
