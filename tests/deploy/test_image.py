import json
import re
import shutil
import tomllib

from image import terminate

from harness import ROOT
from harness.deploy import DEPLOY, chat
from harness.gateway import ANY_PORTS
from harness.process import run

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


def test_its_command_serves_a_mounted_config_as_its_user(tmp_path, image, engine_url):
    config = tmp_path / "config"
    config.mkdir()
    (config / "tailwise.toml").write_text(f'backends.a.url = "{engine_url}"')
    command = (*image.config["Entrypoint"], *image.config["Cmd"], *ANY_PORTS)
    with image.start([f"--volume={config}:/etc/tailwise:ro"], command, tmp_path) as container:
        assert chat(container.api_and_admin()[0])[0] == 200
        assert terminate(container) == 0
    assert image.run("stat", "--format=%u:%g %a", ".", "journal.db").splitlines() == [
        "10001:10001 700",
        "10001:10001 600",
    ]
