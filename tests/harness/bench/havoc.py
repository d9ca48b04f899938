"""The faults of a chaos run: backends that die and freeze, and a config that keeps changing."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

# A backend counts as healthy once the gateway has had this long to see it return.
RECOVERY_S = 3
# Some freezes outlast the gateway's timeouts, and some end before them.
OUTAGE_S = (0.2, 4)
BETWEEN_FAULTS_S = (0.3, 2)
# Over the half second for which a changed file must stand.
BETWEEN_RELOADS_S = (1, 3)
BREAKAGES = ("\n[unfinished", "\nno_such_key = 1", '\nbackends.bad.url = "nowhere"')


class Stub:
    def __init__(self, program: Path, port: int) -> None:
        self.command = [str(program), "stub", str(port)]
        self.process = subprocess.Popen(self.command)
        self.returns_at: float | None = None
        self.healthy_at = time.monotonic()

    def is_healthy(self, now: float) -> bool:
        return self.returns_at is None and now >= self.healthy_at

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def restore(self) -> None:
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
        else:
            self.process = subprocess.Popen(self.command)
        self.returns_at, self.healthy_at = None, time.monotonic() + RECOVERY_S


@dataclass
class Havoc:
    stubs: list[Stub]
    gateway_pid: int
    config_file: Path
    good_config: Callable[[random.Random], str]
    rng: random.Random
    done: Counter[str] = field(default_factory=Counter)
    next_fault_at: float = 0
    next_reload_at: float = 0

    def step(self) -> None:
        now = time.monotonic()
        for stub in self.stubs:
            if stub.returns_at is not None and now >= stub.returns_at:
                stub.restore()
        healthy = [stub for stub in self.stubs if stub.is_healthy(now)]
        if now >= self.next_fault_at and len(healthy) > 1:
            self.strike(self.rng.choice(healthy), now)
            self.next_fault_at = now + self.rng.uniform(*BETWEEN_FAULTS_S)
        if now >= self.next_reload_at:
            self.reload(broken=self.done["good configs"] > self.done["broken configs"])
            self.next_reload_at = now + self.rng.uniform(*BETWEEN_RELOADS_S)

    def strike(self, stub: Stub, now: float) -> None:
        if self.done["kills"] > self.done["freezes"]:
            stub.freeze()
            self.done["freezes"] += 1
        else:
            stub.kill()
            self.done["kills"] += 1
        stub.returns_at = now + self.rng.uniform(*OUTAGE_S)

    def reload(self, broken: bool) -> None:
        draft = self.config_file.with_suffix(".new")
        draft.write_text(self.good_config(self.rng) + (self.rng.choice(BREAKAGES) * broken))
        draft.replace(self.config_file)
        os.kill(self.gateway_pid, signal.SIGHUP)
        self.done["broken configs" if broken else "good configs"] += 1
