"""What can be told about the image without an engine to build it."""

import json
import re
import shutil
import tomllib

from harness import ROOT
from harness.deploy import DEPLOY, chat
from harness.gateway import ANY_PORTS
from harness.process import run, start

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def test_the_context_has_all_that_the_build_reads(tmp_path):
    for name in re.findall(r"(?m)^!(.+)$", (ROOT / ".dockerignore").read_text()):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        (tmp_path / name).parent.mkdir(exist_ok=True)
        copy(ROOT / name, tmp_path / name)
    run("cargo", "metadata", "--format-version=1", "--no-deps", "--offline", cwd=tmp_path)
    embedded = [
        source.parent / name
        for source in tmp_path.glob("crates/**/*.rs")
        if not re.search(r"\btests?\b|_tests", str(source.relative_to(tmp_path)))
        for name in re.findall(r'include_(?:str|bytes)!\("(.+?)"\)', source.read_text())
    ]
    copied = [tmp_path / name for name in re.findall(r"(?m)^COPY ([^-]\S*)", DOCKERFILE)]
    assert embedded
    assert [path for path in embedded + copied if not path.exists()] == []


def test_it_builds_with_the_crates_rust_version():
    package = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    assert f"FROM rust:{package['rust-version']}-" in DOCKERFILE


def test_its_data_folder_is_a_volume():
    (command,) = map(json.loads, re.findall(r"(?m)^CMD (.*)", DOCKERFILE))
    assert f"\nVOLUME {command[command.index('--data-dir') + 1]}\n" in DOCKERFILE


def test_its_command_serves_a_mounted_config(tmp_path, engine_url):
    (tmp_path / "tailwise.toml").write_text(f'backends.a.url = "{engine_url}"')
    relocated = re.sub("/etc/tailwise|/var/lib/tailwise", str(tmp_path), DOCKERFILE)
    entrypoint, arguments = map(json.loads, re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", relocated))
    with start(*entrypoint, *arguments, *ANY_PORTS, cwd=tmp_path) as gateway:
        assert chat(gateway.api_and_admin()[0])[0] == 200
    assert (tmp_path / "journal.db").is_file()
