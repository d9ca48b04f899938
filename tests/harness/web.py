"""Single HTTP requests, which no proxy variable can divert."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

from harness.process import PATIENCE_S


def send(
    url: str, body: object = None, key: str | None = None, headers: dict[str, str] | None = None
) -> http.client.HTTPResponse:
    """A GET, or a POST of `body` as JSON. Returns once the reply's headers have come."""
    headers = {"content-type": "application/json"} | (headers or {})
    if key:
        headers["authorization"] = f"Bearer {key}"
    address = urlsplit(url).netloc
    connection = http.client.HTTPConnection(address, timeout=PATIENCE_S)
    text = None if body is None else json.dumps(body, separators=(",", ":"))
    connection.request("POST" if text else "GET", url.partition(address)[2], text, headers)
    return connection.getresponse()


def fetch(url: str, body: object = None, key: str | None = None) -> tuple[int, str]:
    with contextlib.closing(send(url, body, key)) as reply:
        return reply.status, reply.read().decode()


def page(url: str, body: object = None, key: str | None = None) -> str:
    """Raises ConnectionError unless the status is 200."""
    status, text = fetch(url, body, key)
    if status != 200:
        raise ConnectionError(f"{url} answered {status}: {text[:300]}")
    return text


def metrics(server_url: str) -> dict[str, float]:
    """By Prometheus series, with its labels."""
    lines = page(f"{server_url}/metrics").splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
    return {series: float(value) for series, value in pairs}


def metric(server_url: str, name: str, containing: str = "") -> int:
    """Sums a metric's series. Raises KeyError if it has none."""
    found = metrics(server_url).items()
    values = [value for key, value in found if key.partition("{")[0] == name and containing in key]
    if not values:
        raise KeyError(name)
    return round(sum(values))
