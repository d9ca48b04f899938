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


class Release:
    def __init__(self, values: str, *flags: str) -> None:
        text = run("helm", "template", "a", CHART, "--values", VALUES / f"{values}.yaml", *flags)
        self.objects = [it for it in yaml.safe_load_all(text) if it]
        self.pod = self.only("StatefulSet")["spec"]["template"]["spec"]
        (self.gateway,) = self.pod["containers"]

    def only(self, kind: str) -> Any:
        (found,) = (it for it in self.objects if it["kind"] == kind)
        return found

    def data(self, kind: str, name: str) -> dict[str, str]:
        if kind == "Secret" and name in EXISTING:
            return EXISTING[name]
        found = self.only(kind)
        assert found["metadata"]["name"] == name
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

    def mount_config(self, folder: Path) -> Path:
        """Fills `folder` as the config volume, and returns the file that the gateway is given."""
        (volume,) = (it for it in self.pod["volumes"] if it["name"] == "config")
        (mount,) = (it for it in self.gateway["volumeMounts"] if it["name"] == "config")
        config, secret = volume["projected"]["sources"]
        files = self.data("ConfigMap", config["configMap"]["name"])
        for name, text in (files | self.data("Secret", secret["secret"]["name"])).items():
            (folder / name).write_text(text)
        return folder / Path(self.gateway["args"][-1]).relative_to(mount["mountPath"])
