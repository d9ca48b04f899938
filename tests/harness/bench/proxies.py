"""How to start each proxy that is measured."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from harness import CACHE, ROOT
from harness.bench.calls import chat
from harness.bench.load import Server
from harness.gateway import listen_flags
from harness.process import HOST, Process, reserved_ports
from harness.web import page

PEERS = Path(os.environ.get("TAILWISE_PEERS", CACHE / "tailwise-peers"))
# Fine enough to time a start by.
POLL_S = 0.002
STOP_TIMEOUT_S = 10
ROUTER_FLAGS = {
    "smg": "launch --log-level warn --disable-tokenizer-autoload",
    "vllm-router": "--log-level warning",
    "sglang-router": "launch --log-level warn",
}


@dataclass(frozen=True)
class Site:
    folder: Path
    port: int
    admin_port: int
    backends: list[str]


class Proxy(Protocol):
    def command(self, site: Site) -> list[object]:
        """Writes what the proxy needs into the site's folder, and returns what starts it."""


def peer(name: str) -> str:
    """The machine's own program, or else one that is installed now."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", str(PEERS / "bin")])
    if not shutil.which(name, path=path):
        subprocess.run([ROOT / "benches/race/install-peers.sh", PEERS], check=True)
    return shutil.which(name, path=path) or name


class Nginx:
    """At its cheapest for this job: no access log, no temporary files, pooled connections."""

    def command(self, site: Site) -> list[object]:
        temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = site.folder / "nginx.conf"
        config.write_text(f"""
            daemon off; master_process off;
            pid {site.folder}/nginx.pid;
            events {{ worker_connections 8192; }}
            http {{
                access_log off;
                client_max_body_size 16m; client_body_buffer_size 1m;
                keepalive_requests 1000000;
                {" ".join(f"{kind}_temp_path {site.folder}/{kind};" for kind in temporary)}
                upstream backend {{
                    least_conn; {" ".join(f"server {address};" for address in site.backends)}
                    keepalive 256; keepalive_requests 1000000;
                }}
                server {{
                    listen {HOST}:{site.port} backlog=4096;
                    location / {{
                        proxy_pass http://backend;
                        proxy_http_version 1.1;
                        proxy_set_header Connection "";
                        proxy_buffering off;
                    }}
                }}
            }}
        """)
        return [peer("nginx"), "-e", "stderr", "-c", config]


class Haproxy:
    def command(self, site: Site) -> list[object]:
        servers = "\n".join(f"server s{nth} {it}" for nth, it in enumerate(site.backends))
        config = site.folder / "haproxy.cfg"
        config.write_text(f"""
            global
                nbthread 1
                maxconn 4096
            listen backend
                mode http
                bind {HOST}:{site.port}
                option http-no-delay
                http-reuse always
                balance leastconn
                timeout connect 10s
                timeout client 1m
                timeout server 1m
                {servers}\n""")
        return [peer("haproxy"), "-db", "-f", config]


@dataclass(frozen=True)
class Router:
    """One of the LLM routers, choosing by cached prefix as the gateway does."""

    name: str

    def command(self, site: Site) -> list[object]:
        flags = f"""{ROUTER_FLAGS[self.name]} --host {HOST} --port {site.port}
            --prometheus-host {HOST} --prometheus-port {site.admin_port}
            --policy cache_aware --worker-startup-check-interval 1 --worker-urls"""
        urls = [f"http://{address}" for address in site.backends]
        offline = ["env", "HF_HUB_OFFLINE=1", f"NO_PROXY={HOST}", f"no_proxy={HOST}"]
        return [*offline, peer(self.name), *flags.split(), *urls]


@dataclass(frozen=True)
class Tailwise:
    """With everything on: the slo policy, the journal, metrics, and tenants with keys and caps."""

    binary: Path
    threads: int | None = 1
    tokenizer: Path | None = None
    tenants: int = 1
    slots: int | None = None
    settings: str = ""

    def config(self, site: Site) -> str:
        lines = [self.settings]
        slots = f", slots = {self.slots}" if self.slots else ""
        for nth, address in enumerate(site.backends):
            lines.append(f'backends.stub{nth} = {{ url = "http://{address}"{slots} }}')
        for nth in range(self.tenants):
            lines.append(f'tenants.t{nth} = {{ keys = ["key-{nth}"], max_concurrency = 20000 }}')
        return "\n".join(lines)

    def command(self, site: Site) -> list[object]:
        (site.folder / "tailwise.toml").write_text(self.config(site))
        flags = {
            "config": site.folder / "tailwise.toml",
            "data-dir": site.folder,
            "policy": "slo",
            "threads": self.threads,
            "tokenizer": self.tokenizer,
        }
        given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        return [self.binary, "serve", *listen_flags(site.port, site.admin_port), *given]


@contextlib.contextmanager
def new_site(backend_ports: list[int]) -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as folder, reserved_ports(2) as (port, admin_port):
        yield Site(Path(folder), port, admin_port, [f"{HOST}:{it}" for it in backend_ports])


@contextlib.contextmanager
def running_at(site: Site, proxy: Proxy, core: int | None) -> Iterator[Server]:
    """Yields once it has relayed a chat and, if it is an LLM router, knows every backend."""
    pin = [] if core is None else ["taskset", "--cpu-list", core]
    keys = proxy.tenants if isinstance(proxy, Tailwise) else 1
    with Process([*pin, *proxy.command(site)], site.folder / "log") as process:
        server = Server(process.pid, site.port, keys, site.admin_port)

        def is_ready() -> bool:
            if isinstance(proxy, Router):
                healthy = page(f"{server.url}/workers").count('"is_healthy":true')
                if healthy < len(site.backends):
                    return False
            chat(server, ["Hello"])
            return True

        process.wait_until(is_ready, POLL_S)
        try:
            yield server
        finally:
            # A gateway then finishes its journal. A proxy that will not stop is killed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.stop(STOP_TIMEOUT_S)


@contextlib.contextmanager
def running(proxy: Proxy, backends: list[Server], core: int | None) -> Iterator[Server]:
    with new_site([it.port for it in backends]) as site, running_at(site, proxy, core) as server:
        yield server
