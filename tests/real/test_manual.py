"""Follows the quick start with real engines, on free ports and in a temporary home."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/start/quickstart.md").read_text()
# Only a failing test waits this long.
PATIENCE_S = 300


def wait_until_page_has(url: str, text: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), opener.open(url, timeout=PATIENCE_S) as reply:
            if text in reply.read().decode():
                return
        time.sleep(0.2)
    raise TimeoutError(f"{url} never had {text!r}")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [held.enter_context(listener).getsockname()[1] for listener in listeners]


def stop(server: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGTERM)
    server.wait(PATIENCE_S)


def test_the_quick_start_ends_in_a_report_of_a_capped_tenant(tmp_path):
    llama, ollama, api, admin = free_ports(4)
    binary, admin_url = os.environ["TAILWISE_BIN"], f"http://127.0.0.1:{admin}"
    replacements = {
        "8080": llama,
        "11434": ollama,
        "8099": api,
        "~/.cache/tailwise-engines": os.environ["TAILWISE_ENGINES"],
        "tests/real/": f"{ROOT}/tests/real/",
        "tailwise serve": f"{binary} serve --listen 127.0.0.1:{api} --admin-listen {admin_url[7:]}",
        "tailwise admin": f"{binary} admin --url {admin_url}",
        "tailwise ": f"{binary} ",
    }
    page = re.sub("|".join(map(re.escape, replacements)), lambda it: str(replacements[it[0]]), PAGE)
    # What a reader leaves running, and the page that shows that it is ready.
    servers = {
        f" llamacpp {llama}": (f"http://127.0.0.1:{llama}/health", "ok"),
        f" ollama {ollama}": (f"http://127.0.0.1:{ollama}/v1/models", "smollm2"),
        " serve ": (f"http://127.0.0.1:{api}/v1/models", '"chat"'),
    }
    folder = tmp_path / "gateway"
    folder.mkdir()
    place = {"cwd": folder, "env": os.environ | {"HOME": str(tmp_path), "no_proxy": "127.0.0.1"}}
    outputs = []

    with contextlib.ExitStack() as running:
        for mark, text in re.findall(r"^```(.+?)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
            if mark in ("toml save", "toml append"):
                with (folder / "tailwise.toml").open("a") as config:
                    config.write(text)
            elif mark != "sh needs=engines":
                continue
            elif ready := next((it for words, it in servers.items() if words in text), None):
                command = ["sh", "-c", f"exec {text}"]
                running.callback(stop, subprocess.Popen(command, start_new_session=True, **place))
                wait_until_page_has(*ready)
            else:
                if " report " in text:
                    wait_until_page_has(f"{admin_url}/metrics", "journal_records_total 7\n")
                command = ["sh", "-ec", text]
                output = subprocess.check_output(command, text=True, timeout=PATIENCE_S, **place)
                outputs.append(output)
        wait_until_page_has(f"{admin_url}/metrics", 'max_concurrency{tenant="search"} 3\n')

    checked, reply, _, burst, by_backend, by_tenant = outputs
    assert "smollm2:latest" in checked
    assert "x-tailwise-backend: " in reply
    assert "data: [DONE]" in reply
    # How many overlap depends on the machine, but the cap always admits three.
    statuses = burst.split()[-6:]
    assert set(statuses) <= {"200", "429"}
    assert statuses.count("200") >= 3
    assert re.search(r"^total +7 +0 +0 ", by_backend, re.MULTILINE)
    assert re.search(r"^search +6 +0 +0 ", by_tenant, re.MULTILINE)
