import re
import shlex
import shutil
import subprocess
import tomllib

from harness.deploy import DEPLOY, FLUSH_S, check_config, seconds
from harness.gateway import ANY_PORTS
from harness.process import run, start
from harness.web import fetch

FOLDER = DEPLOY / "systemd"
UNIT = (FOLDER / "tailwise.service").read_text()
CONFIG = FOLDER / "tailwise.toml"


def settings(key, unit=UNIT):
    return re.findall(rf"(?m)^{key}=(.*)$", unit)


def relocated(folder):
    """The unit, with this binary, and with its files in `folder`."""
    unit = UNIT.replace("/usr/local/bin/tailwise", shutil.which("tailwise"))
    return re.sub("/etc/tailwise|/var/lib/tailwise", str(folder), unit)


def test_the_unit_verifies_without_a_warning(tmp_path):
    path = tmp_path / "tailwise.service"
    path.write_text(relocated(tmp_path))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_unit_is_hardened():
    report = run("systemd-analyze", "security", "--offline=true", FOLDER / "tailwise.service")
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 1.5


def test_only_its_user_can_read_its_data():
    assert settings("StateDirectoryMode") + settings("UMask") == ["0700", "0077"]


def test_sysusers_makes_the_user(tmp_path):
    users = FOLDER / "tailwise.sysusers"
    (tmp_path / "etc").mkdir()
    run("systemd-sysusers", "--dry-run", f"--root={tmp_path}", users)
    assert re.findall(r"(?m)^u (\S+)", users.read_text()) == settings("User")


def test_the_config_loads_and_its_drain_fits():
    assert "valid" in check_config(CONFIG)
    drain = tomllib.loads(CONFIG.read_text())["limits"]["drain_timeout"]
    assert seconds(*settings("TimeoutStopSec")) >= seconds(drain) + FLUSH_S


def test_its_commands_start_reload_and_stop_the_gateway(tmp_path, engine_url):
    unit, config = relocated(tmp_path), tmp_path / "tailwise.toml"
    config.write_text(CONFIG.read_text().replace("http://127.0.0.1:8000", engine_url))
    with start(*shlex.split(*settings("ExecStart", unit)), *ANY_PORTS, cwd=tmp_path) as gateway:
        _, admin = gateway.api_and_admin()
        reload = " && ".join(settings("ExecReload", unit))
        reload = ["sh", "-c", reload.replace("$MAINPID", str(gateway.pid))]
        run(*reload)
        reloaded = 'tailwise_config_reloads_total{result="ok"} 1'
        gateway.wait_until(lambda: reloaded in fetch(f"{admin}/metrics")[1])

        config.write_text("not toml")
        assert subprocess.run(reload, capture_output=True).returncode == 1
        assert gateway.stop() == 0
