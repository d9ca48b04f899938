"""Builds the Dockerfile's last stage with Buildah, and runs commands in the image.

No registry is called. The build stage is replaced by the binary under test, and the base image by
a few of this machine's programs and libraries.
"""

import contextlib
import json
import os
import re
import shutil
import signal
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harness import ROOT
from harness.deploy import DEPLOY
from harness.process import SHORT_PATIENCE_S, Process, family, run, start

# What the Dockerfile and the tests call. Debian's slim image has them all.
PROGRAMS = ("/bin/sh", "/usr/bin/install", "/usr/bin/stat", "/usr/sbin/useradd")
ROOTS = "/etc/ssl/certs/ca-certificates.crt"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# This needs no container runtime, and leaves the command on this machine's network.
CHROOT = "--isolation=chroot"


class Image:
    def __init__(self, folder: Path) -> None:
        store = (f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs")
        self.buildah = ("buildah", *store)
        base, build = stand_in_base(folder / "base"), stand_in_build(folder / "build")

        empty = run(*self.buildah, "from", "scratch").strip()
        run(*self.buildah, "copy", empty, base, "/")
        run(*self.buildah, "config", f"--env=PATH={PATH}", empty)
        dockerfile = DEPLOY / "Dockerfile"
        base_name = re.findall(r"(?m)^FROM (\S+)", dockerfile.read_text())[-1]
        run(*self.buildah, "commit", "--rm", empty, f"docker.io/library/{base_name}")

        flags = (CHROOT, "--pull-never", f"--build-context=build={build}", "--tag=tailwise")
        run(*self.buildah, "build", *flags, f"--file={dockerfile}", ROOT)
        self.container = run(*self.buildah, "from", "--pull-never", "tailwise").strip()
        self.config = json.loads(run(*self.buildah, "inspect", self.container))["OCIv1"]["config"]

    def run(self, *command: object, flags: Sequence[str] = ()) -> str:
        return run(*self.buildah, "run", CHROOT, *flags, self.container, "--", *command)

    def start(self, flags: Sequence[str], command: Sequence[object], logs: Path) -> Process:
        return start(*self.buildah, "run", CHROOT, *flags, self.container, "--", *command, cwd=logs)

    def give_to_group(self, folders: Iterable[Path], group: int) -> None:
        """As fsGroup does. It is done inside, where a user who is not root has the image's ids."""
        mounts = [f"--volume={folder}:/volumes/{folder.name}" for folder in folders]
        install = f"install --directory --group={group} --mode=2775 /volumes/*"
        self.run("sh", "-c", install, flags=["--user=0", *mounts])


@contextlib.contextmanager
def built_image(folder: Path) -> Iterator[Image]:
    image = Image(folder)
    yield image
    run(*image.buildah, "rmi", "--all", "--force")


def terminate(container: Process) -> int:
    """Sends SIGTERM to the command, and not to Buildah. Returns its exit code."""
    os.kill(family(container.pid)[-1], signal.SIGTERM)
    return container.child.wait(SHORT_PATIENCE_S)


def stand_in_base(folder: Path) -> Path:
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", *PROGRAMS, shutil.which("tailwise")))
    for path in {*PROGRAMS, *libraries}:
        run("install", "-D", path, f"{folder}{path}")
    (folder / "etc").mkdir()
    (folder / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (folder / "etc/group").write_text("root:x:0:\n")
    return folder


def stand_in_build(folder: Path) -> Path:
    run("install", "-D", "--strip", shutil.which("tailwise"), folder / "usr/local/bin/tailwise")
    run("install", "-D", "--mode=644", ROOTS, f"{folder}{ROOTS}")
    run("install", "-D", "--mode=644", os.devnull, folder / "src/THIRD-PARTY-NOTICES")
    return folder
