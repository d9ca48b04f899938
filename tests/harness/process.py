"""Commands, ports, and server processes on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")
Env = Mapping[str, object] | None

HOST = "127.0.0.1"
# Only a failing test waits this long. vLLM takes minutes to start on a busy machine.
PATIENCE_S = 600
# For what involves no engine.
SHORT_PATIENCE_S = 60
POLL_S = 0.1


def wait_for(
    what: str, probe: Callable[[], T | None], patience_s: float = PATIENCE_S, poll_s: float = POLL_S
) -> T:
    deadline = time.monotonic() + patience_s
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {patience_s} s for {what}")
        time.sleep(poll_s)
    return found


@contextlib.contextmanager
def reserved_ports(count: int) -> Iterator[list[int]]:
    """Bound but not listening: a server can take each, and the kernel gives it to nobody else."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((HOST, 0))
        yield [holder.getsockname()[1] for holder in holders]


def free_port() -> int:
    with reserved_ports(1) as [port]:
        return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def family(root: int) -> list[int]:
    """A process's id, and then those of its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    members = [root]
    for member in members:
        members.extend(pid for pid, parent in parents.items() if parent == member)
    return members


def has_ended(pid: int) -> bool:
    """For a process that is not this one's child. One that nobody has waited for has ended too."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def environment(added: Env) -> dict[str, str]:
    return os.environ | {name: str(value) for name, value in (added or {}).items()}


class CommandError(AssertionError):
    pass


def attempt(
    *command: object, cwd: Path | None = None, env: Env = None, timeout_s: float | None = None
) -> subprocess.CompletedProcess[str]:
    words = [str(part) for part in command]
    return subprocess.run(
        words, cwd=cwd, env=environment(env), capture_output=True, text=True, timeout=timeout_s
    )


def run(*command: object, cwd: Path | None = None, env: Env = None) -> str:
    """Returns its output. Raises if it fails."""
    done = attempt(*command, cwd=cwd, env=env)
    if done.returncode:
        raise CommandError(f"exit {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


class Process:
    """Runs for the length of a `with` block. Its descendants end with it."""

    patience_s = PATIENCE_S

    def __init__(
        self, command: Sequence[object], log: Path, env: Env = None, cwd: Path | None = None
    ) -> None:
        self.log_path = log
        with log.open("wb") as output:
            self.child = subprocess.Popen(
                [str(part) for part in command],
                cwd=cwd,
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self.child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_until(self, probe: Callable[[], T | None], poll_s: float = POLL_S) -> T:
        """An OSError from the probe means not yet."""

        def probe_while_alive() -> T | None:
            if self.child.poll() is not None:
                raise RuntimeError(f"{self.child.args!r} exited with {self.child.returncode}")
            with contextlib.suppress(OSError):
                return probe()
            return None

        try:
            return wait_for(repr(self.child.args), probe_while_alive, self.patience_s, poll_s)
        except (RuntimeError, TimeoutError) as error:
            error.add_note(f"Its log ends:\n{self.log()[-4000:]}")
            raise

    def logged(self, pattern: str) -> re.Match[str]:
        return self.wait_until(lambda: re.search(pattern, self.log()))

    def api_and_admin(self) -> tuple[str, ...]:
        """The URLs that a gateway logs, as text or as JSON."""
        return self.logged(r"listening.*?(http://[\d.:]+).*?(http://[\d.:]+).*\n").groups()

    def stop(self, patience_s: float = SHORT_PATIENCE_S) -> int:
        self.child.terminate()
        return self.child.wait(patience_s)

    def kill(self) -> None:
        if self.child.returncode is None:
            # Ollama's runner leads a process group of its own.
            for pid in reversed(family(self.pid)):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            self.child.wait()


def start(*command: object, cwd: Path, env: Env = None) -> Process:
    """A server that is quick to start, with its log in `cwd`."""
    process = Process(command, cwd / f"{time.monotonic_ns()}.log", env, cwd)
    process.patience_s = SHORT_PATIENCE_S
    return process
