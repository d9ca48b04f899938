"""Stands in for the kubelet: runs a namespace's gateway pods in the image, as their specs say.

Pods share this machine's network, so each gets free ports on loopback. The preStop pause, the
resources, seccomp and the read-only root are not applied.
"""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any, Self

from chart import Objects
from cluster import Cluster
from image import Image, terminate

from harness.gateway import ANY_PORTS
from harness.process import SHORT_PATIENCE_S, wait_for
from harness.web import fetch


class Pod:
    def __init__(self, pod: Any, objects: Objects, image: Image, node: Path) -> None:
        self.name, self.spec = pod["metadata"]["name"], pod["spec"]
        (self.container,) = self.spec["containers"]
        self.folders: dict[str, Path] = {}
        security = self.spec["securityContext"]
        for volume in self.spec["volumes"]:
            own = {"claimName": f"{pod['metadata']['uid']}-{volume['name']}"}
            folder = node / volume.get("persistentVolumeClaim", own)["claimName"]
            folder.mkdir(exist_ok=True)
            self.folders[volume["name"]] = folder
        image.give_to_group(self.folders.values(), security["fsGroup"])
        self.project(objects)

        flags = ["--user={runAsUser}:{runAsGroup}".format(**security)]
        flags += [f"--env={name}={value}" for name, value in objects.env(self.container).items()]
        for mount in self.container["volumeMounts"]:
            mode = "ro" if mount.get("readOnly") else "rw"
            flags.append(f"--volume={self.folders[mount['name']]}:{mount['mountPath']}:{mode}")
        command = (*image.config["Entrypoint"], *self.container["args"], *ANY_PORTS)
        self.process = image.start(flags, command, node)

    def url(self, port: str) -> str:
        return dict(zip(("api", "admin"), self.process.api_and_admin(), strict=True))[port]

    def passes(self, probe: str) -> bool:
        request = self.container[probe]["httpGet"]
        return fetch(self.url(request["port"]) + request["path"])[0] == 200

    def project(self, objects: Objects) -> None:
        """As the kubelet does: each file is a link through `..data`, which is swapped at once."""
        (volume,) = (it for it in self.spec["volumes"] if "projected" in it)
        folder, files = self.folders[volume["name"]], objects.projected(volume)
        if files == {it.name: it.read_text() for it in folder.glob("..data/*")}:
            return
        version = folder / f"..{time.monotonic_ns()}"
        version.mkdir()
        for name, text in files.items():
            (version / name).write_text(text)
            (version / name).chmod(volume["projected"]["defaultMode"])
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")
        for name in files:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(f"..data/{name}")


class Kubelet:
    def __init__(self, cluster: Cluster, image: Image, node: Path) -> None:
        self.cluster, self.image, self.node = cluster, image, node
        self.pods: dict[str, Pod] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pod in self.pods.values():
            pod.process.kill()

    def roll_out(self) -> list[Pod]:
        """Works until the StatefulSet's controller says that every pod is new and ready."""
        wait_for("the rollout", self.sync, SHORT_PATIENCE_S)
        return sorted(self.pods.values(), key=lambda pod: pod.name)

    def sync(self) -> bool:
        objects = self.cluster.get("statefulsets,pods,configmaps,secrets")
        wanted = {it["metadata"]["uid"]: it for it in objects.all("Pod")}
        for uid in self.pods.keys() - wanted.keys():
            assert terminate(self.pods[uid].process) == 0
            del self.pods[uid]
        for uid, pod in wanted.items():
            if uid in self.pods:
                self.pods[uid].project(objects)
            else:
                self.pods[uid] = Pod(pod, objects, self.image, self.node)
                self.report_when_ready(self.pods[uid])

        workload = objects.only("StatefulSet")
        status, replicas = workload["status"], workload["spec"]["replicas"]
        counts = {status.get(it, 0) for it in ("replicas", "updatedReplicas", "readyReplicas")}
        is_seen = status.get("observedGeneration") == workload["metadata"]["generation"]
        return is_seen and counts == {replicas}

    def report_when_ready(self, pod: Pod) -> None:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            pod.process.wait_until(partial(pod.passes, probe))
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        patch = json.dumps({"status": status})
        self.cluster.kubectl("patch", "pod", pod.name, "--subresource=status", f"--patch={patch}")
