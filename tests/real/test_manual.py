"""Follows the quick start with real engines, on free ports and in a temporary home."""

import contextlib
import re
from urllib.parse import urlsplit

from harness import ROOT
from harness.engine import INSTALLED
from harness.gateway import BINARY
from harness.process import PATIENCE_S, Process, attempt, reserved_ports
from harness.web import page

PAGE = (ROOT / "docs/start/quickstart.md").read_text()


def wait_until_page_has(server, url, text):
    server.wait_until(lambda: text in page(url))


def test_the_quick_start_ends_in_a_report_of_a_capped_tenant(tmp_path):
    with reserved_ports(4) as (llama, ollama, api, admin):
        admin_url = f"http://127.0.0.1:{admin}"
    replacements = {
        "8080": llama,
        "11434": ollama,
        "8099": api,
        "~/.cache/tailwise-engines": INSTALLED,
        "tests/real/": f"{ROOT}/tests/real/",
        "tailwise serve": f"{BINARY} serve --listen 127.0.0.1:{api} --admin-listen {admin_url[7:]}",
        "tailwise admin": f"{BINARY} admin --url {admin_url}",
        "tailwise ": f"{BINARY} ",
    }
    pattern = "|".join(map(re.escape, replacements))
    steps = re.sub(pattern, lambda found: str(replacements[found[0]]), PAGE)
    # What a reader leaves running, and the page that shows that it is ready.
    servers = {
        f" llamacpp {llama}": (f"http://127.0.0.1:{llama}/health", "ok"),
        f" ollama {ollama}": (f"http://127.0.0.1:{ollama}/v1/models", "smollm2"),
        " serve ": (f"http://127.0.0.1:{api}/v1/models", '"chat"'),
    }
    folder = tmp_path / "gateway"
    folder.mkdir()
    place = {"cwd": folder, "env": {"HOME": tmp_path, "no_proxy": "127.0.0.1"}}
    metrics_url, outputs = f"{admin_url}/metrics", []

    with contextlib.ExitStack() as running:
        for mark, text in re.findall(r"^```(.+?)\n(.*?)^```$", steps, re.MULTILINE | re.DOTALL):
            if mark in ("toml save", "toml append"):
                with (folder / "tailwise.toml").open("a") as config:
                    config.write(text)
            elif mark != "sh needs=engines":
                continue
            elif ready := next((it for words, it in servers.items() if words in text), None):
                log = tmp_path / f"{urlsplit(ready[0]).port}.log"
                server = running.enter_context(Process(["sh", "-c", f"exec {text}"], log, **place))
                wait_until_page_has(server, *ready)
            else:
                if " report " in text:
                    wait_until_page_has(server, metrics_url, "journal_records_total 8\n")
                done = attempt("sh", "-ec", text, timeout_s=PATIENCE_S, **place)
                assert done.returncode == 0, done.stderr
                outputs.append(done.stdout)
        wait_until_page_has(server, metrics_url, 'max_concurrency{tenant="search"} 3\n')

    checked, reply, drained, _, burst, by_backend, by_tenant = outputs
    assert "smollm2:latest" in checked
    assert "x-tailwise-backend: " in reply
    assert "data: [DONE]" in reply
    assert "x-tailwise-backend: ollama" in drained
    # How many overlap depends on the machine, but the cap always admits three.
    statuses = burst.split()[-6:]
    assert set(statuses) <= {"200", "429"}
    assert statuses.count("200") >= 3
    assert re.search(r"^total +8 +0 +0 ", by_backend, re.MULTILINE)
    assert re.search(r"^search +6 +0 +0 ", by_tenant, re.MULTILINE)
