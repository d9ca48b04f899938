#!/usr/bin/env python3
"""Measures what 100,000 keys cost: a request, one more key, the start, and memory.

Two gateways run side by side, one with a single key and one with all of them, and take turns.
"""

import argparse
import contextlib
import hashlib
import http.client
import json
import sqlite3
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.bench.load import build
from harness.bench.usage import cpu_seconds, resident_megabytes
from harness.gateway import Gateway
from harness.web import page

KEYS = 100_000
ROUNDS = 9
REQUESTS = 2000
NEW_KEYS = 50
CONFIG = "auth = 'keys'\nadmin.token = 'token'\nbackends.a.url = 'http://127.0.0.1:1'"


def send(url: str, method: str, path: str, key: str, count: int) -> None:
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        for _ in range(count):
            connection.request(method, path, None if method == "GET" else b"{}", {"x-api-key": key})
            reply = connection.getresponse()
            text = reply.read()
            if reply.status != 200:
                raise RuntimeError(text)


def copy_key(database: Path, count: int) -> None:
    """Stores keys like the one that is there, which is quicker than asking for each."""
    with contextlib.closing(sqlite3.connect(database)) as rows, rows:
        [(rank, value)] = rows.execute("SELECT rank, value FROM entries WHERE name LIKE 'key:%'")
        row = json.loads(value)
        for nth in range(count):
            row["key"] |= {
                "id": f"key_{nth:016x}",
                "sha256": hashlib.sha256(b"%d" % nth).hexdigest(),
            }
            values = (f"key:{row['key']['id']}", rank, json.dumps(row))
            rows.execute("INSERT INTO entries (name, rank, value) VALUES (?, ?, ?)", values)


@contextlib.contextmanager
def gateway_with(keys: int, binary: Path) -> Iterator[tuple[Gateway, str]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tailwise.toml").write_text(CONFIG)
        flags = ("--config", folder / "tailwise.toml")
        with Gateway(folder, *flags, binary=binary) as first:
            first.wait_until_listening()
            send(first.admin_url, "PUT", "/api/tenants/t", "token", 1)
            key = json.loads(page(f"{first.admin_url}/api/tenants/t/keys", {}, "token"))["key"]
        copy_key(first.data / "tenants.db", keys - 1)
        with Gateway(folder, *flags, binary=binary) as gateway:
            gateway.wait_until_listening()
            cpu, memory = cpu_seconds(gateway.pid), resident_megabytes(gateway.pid)
            print(f"{keys} keys: {cpu:.2f} s of CPU to start, {memory:.0f} MB")
            yield gateway, key


def bytes_written(gateway: Gateway) -> int:
    return int(Path(f"/proc/{gateway.pid}/io").read_text().split("wchar:")[1].split()[0])


def measure(gateway: Gateway, key: str) -> tuple[float, float, float]:
    """Microseconds of CPU for a request and for a new key, and the bytes written for the latter."""
    began = cpu_seconds(gateway.pid)
    send(gateway.url, "GET", "/v1/models", key, REQUESTS)
    served, written = cpu_seconds(gateway.pid), bytes_written(gateway)
    send(gateway.admin_url, "POST", "/api/tenants/t/keys", "token", NEW_KEYS)
    return (
        (served - began) / REQUESTS * 1e6,
        (cpu_seconds(gateway.pid) - served) / NEW_KEYS * 1e6,
        (bytes_written(gateway) - written) / NEW_KEYS,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="default: a release build of this tree")
    binary = parser.parse_args().binary or build("tailwise")
    with gateway_with(1, binary) as few, gateway_with(KEYS, binary) as many:
        rounds = [(measure(*few), measure(*many)) for _ in range(ROUNDS)]
    for keys, samples in zip((1, KEYS), zip(*rounds, strict=True), strict=True):
        names = ("us of CPU a request", "us of CPU a new key", "bytes written a new key")
        for name, values in zip(names, zip(*samples, strict=True), strict=True):
            median = statistics.median(values)
            print(f"{keys} keys: {median:.0f} {name} ({min(values):.0f} to {max(values):.0f})")


if __name__ == "__main__":
    main()
