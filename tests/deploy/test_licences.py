from harness import ROOT
from harness.process import run


def test_dependencies_pass_cargo_deny():
    checks = ("licenses", "sources", "bans")
    verdict = run("cargo-deny", "--locked", "--workspace", "check", *checks, cwd=ROOT)
    assert [check for check in checks if f"{check} ok" not in verdict] == []
