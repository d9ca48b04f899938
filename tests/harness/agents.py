"""Claude Code and Codex, each with an empty home folder and a proxy that leads nowhere."""

import contextlib
import json
import os
import signal
import socketserver
import subprocess
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from harness.engine import INSTALLED

PROGRAMS = INSTALLED / "agents/node_modules/.bin"
# A turn takes a few seconds. Both agents retry for minutes when a server misbehaves.
TURN_TIMEOUT_S = 120


class Tripwire(socketserver.TCPServer):
    """A proxy that notes where a client wanted to go, and hangs up."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.seen: list[bytes] = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, _address: Any) -> None:
        request.settimeout(5)
        self.seen.append(request.recv(200))


class Turn(NamedTuple):
    status: int
    answer: str
    log: str


class Agent(ABC):
    """One conversation, in the folder `work`."""

    # Words in the prompt with which it asks for a summary of its history.
    compaction_prompt: str

    def __init__(self, home: Path, url: str, key: str, proxy: str) -> None:
        self.work = home / "work"
        self.work.mkdir(parents=True)
        self.turns = 0
        self.env = {
            "HOME": str(home),
            "TMPDIR": str(home),
            "PATH": f"{INSTALLED / 'node/bin'}:{os.defpath}",
            "HTTP_PROXY": proxy,
            "HTTPS_PROXY": proxy,
            "NO_PROXY": "127.0.0.1",
        } | self.configure(home, url, key)

    @abstractmethod
    def configure(self, home: Path, url: str, key: str) -> dict[str, str]:
        """Writes its settings, and returns its environment."""

    @abstractmethod
    def command(self, prompt: str) -> list[str]: ...

    @staticmethod
    @abstractmethod
    def shell(command: str) -> dict[str, object]:
        """The part of an emulator's rule that makes it run `command`."""

    def ask(self, prompt: str, *options: str) -> Turn:
        program, *arguments = self.command(prompt)
        self.turns += 1
        with subprocess.Popen(
            [PROGRAMS / program, *arguments, *options],
            cwd=self.work,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as child:
            try:
                answer, log = child.communicate(timeout=TURN_TIMEOUT_S)
            finally:
                # Codex's command is a launcher, whose child would outlive it.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        print(f"> {prompt}\n{log[-1000:]}\n{answer}")
        return Turn(child.returncode, answer.strip(), log)


class ClaudeCode(Agent):
    compaction_prompt = "create a detailed summary"

    def configure(self, home: Path, url: str, key: str) -> dict[str, str]:
        return {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": key,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def command(self, prompt: str) -> list[str]:
        resume = ["--continue"] if self.turns else []
        return ["claude", "--print", prompt, *resume, "--allowedTools", "Bash"]

    @staticmethod
    def shell(command: str) -> dict[str, object]:
        return {"call": "Bash", "arguments": {"command": command}}


class Codex(Agent):
    compaction_prompt = "CONTEXT CHECKPOINT COMPACTION"

    def configure(self, home: Path, url: str, key: str) -> dict[str, str]:
        settings = {
            "model": "coder",
            "model_provider": "tailwise",
            "model_providers.tailwise.name": "Tailwise",
            "model_providers.tailwise.base_url": f"{url}/v1",
            "model_providers.tailwise.env_key": "TAILWISE_KEY",
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "features.plugins": False,
            # Its sandbox needs user namespaces, which containers often lack. It runs only the
            # commands in the test's script.
            "sandbox_mode": "danger-full-access",
        }
        (home / ".codex").mkdir()
        lines = [f"{name} = {json.dumps(value)}\n" for name, value in settings.items()]
        (home / ".codex/config.toml").write_text("".join(lines))
        return {"TAILWISE_KEY": key}

    def command(self, prompt: str) -> list[str]:
        resume = ["resume", "--last"] if self.turns else []
        return ["codex", "exec", "--skip-git-repo-check", *resume, prompt]

    @staticmethod
    def shell(command: str) -> dict[str, object]:
        return {"call": "exec_command", "arguments": {"cmd": command, "login": False}}
