"""How to start each proxy that is measured."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rig.load import KEYS
from rig.processes import HOST, free_port


class Proxy(Protocol):
    @property
    def name(self) -> str: ...

    def command(self, folder: Path, port: int, backend_port: int) -> list[object]:
        """Writes what the proxy needs into `folder`, and returns what starts it."""


@dataclass
class Nginx:
    """At its cheapest for this job: no access log, no temporary files, pooled connections."""

    workers: int
    name: str = "nginx"

    def command(self, folder: Path, port: int, backend_port: int) -> list[object]:
        path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
        program = shutil.which("nginx", path=path) or sys.exit("nginx is needed: install it")
        temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = folder / "nginx.conf"
        config.write_text(f"""
            daemon off;
            pid {folder}/nginx.pid;
            worker_processes {self.workers};
            events {{ worker_connections 1024; }}
            http {{
                access_log off;
                client_body_buffer_size 1m;
                {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in temporary)}
                upstream backend {{ least_conn; server {HOST}:{backend_port}; keepalive 64; }}
                server {{
                    listen {HOST}:{port};
                    location / {{
                        proxy_pass http://backend;
                        proxy_http_version 1.1;
                        proxy_set_header Connection "";
                        proxy_buffering off;
                    }}
                }}
            }}
        """)
        return [program, "-e", "stderr", "-c", config]


@dataclass
class Tailwise:
    """With its defaults, so the journal and the metrics are on."""

    binary: Path
    threads: int
    tokenizer: str | None = None
    tenants: int = 0

    @property
    def name(self) -> str:
        if self.tenants:
            return f"Tailwise, tenants: {self.tenants:,}"
        return "Tailwise with a tokenizer" if self.tokenizer else "Tailwise"

    def command(self, folder: Path, port: int, backend_port: int) -> list[object]:
        config = [f'backends.stub.url = "http://{HOST}:{backend_port}"']
        limits = "max_concurrency = 1000, tokens_per_minute = 1_000_000_000"
        for nth in range(self.tenants):
            config.append(f"tenants.t{nth} = {{ keys = {KEYS[nth :: self.tenants]}, {limits} }}")
        (folder / "tailwise.toml").write_text("\n".join(config))
        flags = {
            "config": folder / "tailwise.toml",
            "listen": f"{HOST}:{port}",
            "admin-listen": f"{HOST}:{free_port()}",
            "data-dir": folder,
            "threads": self.threads,
            "tokenizer": self.tokenizer,
        }
        return [self.binary, "serve", *(f"--{k}={v}" for k, v in flags.items() if v is not None)]
