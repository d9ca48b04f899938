"""Renders the Helm chart, and gives a pod what the kubelet would."""

import base64
import re
from pathlib import Path
from typing import Any

import yaml

from harness.deploy import DEPLOY
from harness.process import run

CHART = DEPLOY / "helm/tailwise"
VALUES = Path(__file__).with_name("values")
# The Secret that values/external-redis.yaml leaves to its user.
EXISTING = {"mine": {"admin-token": "a-token", "redis-url": "redis://redis:6379"}}


class Objects:
    """Kubernetes objects, from which a pod gets its variables and files."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects

    def all(self, kind: str) -> list[Any]:
        return [it for it in self.objects if it["kind"] == kind]

    def only(self, kind: str) -> Any:
        (found,) = self.all(kind)
        return found

    def data(self, kind: str, name: str) -> dict[str, str]:
        if kind == "Secret" and name in EXISTING:
            return EXISTING[name]
        (found,) = (it for it in self.all(kind) if it["metadata"]["name"] == name)
        if kind == "ConfigMap":
            return found["data"]
        return {key: base64.b64decode(value).decode() for key, value in found["data"].items()}

    def env(self, container: Any) -> dict[str, str]:
        env: dict[str, str] = {}
        for it in container.get("env", []):
            if "value" in it:
                env[it["name"]] = re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], it["value"])
            else:
                source = it["valueFrom"]["secretKeyRef"]
                env[it["name"]] = self.data("Secret", source["name"])[source["key"]]
        return env

    def projected(self, volume: Any) -> dict[str, str]:
        config, secret = volume["projected"]["sources"]
        files = self.data("ConfigMap", config["configMap"]["name"])
        return files | self.data("Secret", secret["secret"]["name"])


class Release(Objects):
    def __init__(self, values: str, *flags: str) -> None:
        file = VALUES / f"{values}.yaml"
        text = run("helm", "template", CHART, "--name-template=a", "--values", file, *flags)
        super().__init__([it for it in yaml.safe_load_all(text) if it])
        self.pod = self.only("StatefulSet")["spec"]["template"]["spec"]
        (self.gateway,) = self.pod["containers"]

    def mount_config(self, folder: Path) -> Path:
        """Fills `folder` as the config volume, and returns the file that the gateway is given."""
        (volume,) = (it for it in self.pod["volumes"] if it["name"] == "config")
        (mount,) = (it for it in self.gateway["volumeMounts"] if it["name"] == "config")
        for name, text in self.projected(volume).items():
            (folder / name).write_text(text)
        return folder / Path(self.gateway["args"][-1]).relative_to(mount["mountPath"])
