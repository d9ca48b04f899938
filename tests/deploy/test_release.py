import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import ROOT
from harness.deploy import DEPLOY, chat, check_config
from harness.gateway import ANY_PORTS
from harness.process import CommandError, run, start
from harness.web import fetch


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    return Path(run(DEPLOY / "release", "--binary", shutil.which("tailwise"), "--out", out).strip())


@pytest.fixture(scope="module")
def unpacked(archive):
    assert not archive.is_relative_to(ROOT)
    run("tar", "--extract", "--file", archive, cwd=archive.parent)
    return archive.parent / archive.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def program(request, tmp_path_factory):
    """The command that runs Tailwise, once it has been installed in one of several ways."""
    if request.param == "archive":
        return [request.getfixturevalue("unpacked") / "tailwise"]
    if request.param == "cargo":
        return [request.config.getoption("installed")]
    wheel, home = request.config.getoption("wheel"), tmp_path_factory.mktemp("home")
    clean = ["env", "--ignore-environment", f"HOME={home}"]
    if request.param == "uvx":
        uvx = Path(sys.executable).with_name("uvx")
        return [*clean, uvx, "--offline", "--python", sys.executable, "--from", wheel, "tailwise"]
    run(sys.executable, "-m", "venv", home)
    run(*clean, home / "bin/pip", "install", "--no-index", wheel)
    needed = re.findall(r"GLIBC_2\.(\d+)", run("objdump", "--dynamic-syms", home / "bin/tailwise"))
    assert max(map(int, needed)) <= 17
    [notices] = home.glob("lib/*/site-packages/tailwise-*/licenses/LICENSE-THIRD-PARTY")
    assert "======== tokio " in notices.read_text()
    return [*clean, home / "bin/tailwise"]


def test_the_checksum_matches(archive):
    assert run("sha256sum", "--check", f"{archive}.sha256", cwd=archive.parent).endswith("OK\n")


def test_the_archive_has_its_papers_and_examples(unpacked):
    for name in ("LICENSE", "README.md", "deploy/systemd/tailwise.service"):
        assert (unpacked / name).read_text() == (ROOT / name).read_text()
    assert "valid" in check_config(unpacked / "config/minimal.toml")


def test_the_archive_credits_the_crates_and_the_c_code_inside_them(unpacked):
    sections = (unpacked / "THIRD-PARTY-NOTICES").read_text().split("\n======== ")
    notices = {section.split()[0]: section for section in sections}
    assert "Permission is hereby granted" in notices["tokio"]
    assert "Microsoft" in notices["libmimalloc-sys"]
    assert "rcgen" not in notices


def test_each_shell_has_its_own_completions(unpacked):
    folder = unpacked / "completions"
    script = "source tailwise.bash; complete -p tailwise"
    assert "-F" in run("bash", "-c", script, cwd=folder)
    assert (folder / "_tailwise").read_text().startswith("#compdef tailwise")
    assert "complete -c tailwise" in (folder / "tailwise.fish").read_text()


def test_a_missing_binary_leaves_no_archive(tmp_path):
    with pytest.raises(CommandError, match="absent"):
        run(DEPLOY / "release", "--binary", tmp_path / "absent", "--out", tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["demo", "serve"])
def test_it_serves_outside_the_checkout(program, command, engine_url, tmp_path):
    flags = ["--backend", engine_url] if command == "serve" else []
    with start(*program, command, *flags, *ANY_PORTS, cwd=tmp_path) as gateway:
        api, admin = gateway.api_and_admin()
        gateway.wait_until(lambda: fetch(f"{api}/ready")[0] == 200)
        assert chat(api)[1].endswith("data: [DONE]\n\n")
        assert "<title>" in fetch(admin)[1]
        assert gateway.stop() == 0
    assert (tmp_path / "tailwise-data/journal.db").is_file() == (command == "serve")
