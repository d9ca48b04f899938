"""A real Kubernetes control plane on loopback: etcd, the API server and the controllers."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from chart import Objects

from harness.process import (
    HOST,
    CommandError,
    Process,
    attempt,
    is_listening,
    reserved_ports,
    run,
    start,
)

# Those that act on what the chart and the autoscaling example make.
CONTROLLERS = (
    "deployment,disruption,garbagecollector,pvc-protection,replicaset,serviceaccount,statefulset"
)


@dataclass(frozen=True)
class Cluster:
    folder: Path
    namespace: str = "default"

    def command(self, tool: str, *arguments: object) -> tuple[object, ...]:
        """It has a home and credentials of its own, so it cannot reach the user's clusters."""
        env = ("env", "--ignore-environment", f"PATH={os.environ['PATH']}", f"HOME={self.folder}")
        kubeconfig = f"--kubeconfig={self.folder}/kubeconfig"
        return (*env, tool, kubeconfig, f"--namespace={self.namespace}", *arguments)

    def run(self, tool: str, *arguments: object) -> str:
        """Also fails on a warning: that is all that a workload gets for breaking Pod Security."""
        done = attempt(*self.command(tool, *arguments))
        if done.returncode or "Warning:" in done.stderr:
            raise CommandError(f"exit {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def helm(self, *arguments: object) -> str:
        return self.run("helm", *arguments)

    def kubectl(self, *arguments: object) -> str:
        return self.run("kubectl", *arguments)

    def get(self, kinds: str) -> Objects:
        return Objects(json.loads(self.kubectl("get", kinds, "--output=json"))["items"])

    def names(self, kinds: str) -> list[str]:
        return self.kubectl("get", kinds, "--output=name").split()

    def apply(self, *objects: Any) -> None:
        path = self.folder / "objects.json"
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
        self.kubectl("apply", "--server-side", "--filename", path)

    def restricted(self, name: str) -> Self:
        """A new namespace under the strictest Pod Security level."""
        labels = {f"pod-security.kubernetes.io/{it}": "restricted" for it in ("enforce", "warn")}
        metadata = {"name": name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return replace(self, namespace=name)


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[Cluster]:
    cluster, token = Cluster(folder), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", "accounts.key", cwd=folder)
    with contextlib.ExitStack() as stack:
        etcd_port, port = stack.enter_context(reserved_ports(2))
        etcd, url = f"http://{HOST}:{etcd_port}", f"https://{HOST}:{port}"
        server = {"server": url, "certificate-authority": "certs/apiserver.crt"}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").touch(mode=0o600)
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

        def launch(program: str, flags: dict[str, object]) -> Process:
            words = (f"--{name}={value}" for name, value in flags.items())
            return stack.enter_context(start(program, *words, cwd=folder))

        etcd_flags = {
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": f"http://{HOST}:0",
            # In milliseconds. The only member waits this long before it elects itself.
            "heartbeat-interval": 20,
            "election-timeout": 100,
        }
        launch("etcd", etcd_flags).logged("ready to serve")
        server_flags = {
            "etcd-servers": etcd,
            "bind-address": HOST,
            "advertise-address": HOST,
            "secure-port": port,
            # An endpoint may not be on loopback, so the server must not publish its own.
            "endpoint-reconciler-type": "none",
            "cert-dir": "certs",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "service-account-issuer": url,
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        api = launch("kube-apiserver", server_flags)
        ready = cluster.command("kubectl", "get", "--raw=/readyz")
        api.wait_until(lambda: is_listening(port) and attempt(*ready).stdout == "ok")
        controller_flags = {
            "kubeconfig": "kubeconfig",
            "controllers": CONTROLLERS,
            "leader-elect": "false",
            "secure-port": 0,
            # By default it would make a folder under /usr.
            "flex-volume-plugin-dir": "plugins",
        }
        controllers = launch("kube-controller-manager", controller_flags)
        controllers.wait_until(lambda: cluster.names("serviceaccounts"))
        yield cluster
