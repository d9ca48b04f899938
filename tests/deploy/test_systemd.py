import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tomllib

from harness.deploy import DEPLOY, FLUSH_S, check_config, seconds
from harness.process import HOST, SHORT_PATIENCE_S, has_ended, reserved_ports, run, start, wait_for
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


def test_its_commands_start_upgrade_and_stop_the_gateway(tmp_path, engine_url):
    unit, config = relocated(tmp_path), tmp_path / "tailwise.toml"
    assert settings("Type") == ["notify"]
    reload = shlex.split(*settings("ExecReload", unit))
    with reserved_ports(2) as (api, admin), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bus:
        listeners = f'listen = "{HOST}:{api}"\nadmin.listen = "{HOST}:{admin}"\n'
        text = CONFIG.read_text().replace("http://127.0.0.1:8000", engine_url)
        config.write_text(listeners + text)
        bus.bind(str(tmp_path / "notify"))
        bus.settimeout(SHORT_PATIENCE_S)
        command = shlex.split(*settings("ExecStart", unit))
        with start(*command, cwd=tmp_path, env={"NOTIFY_SOCKET": tmp_path / "notify"}) as first:
            assert bus.recv(64) == b"READY=1"
            config.write_text("not toml")
            assert subprocess.run(reload, capture_output=True).returncode == 1

            config.write_text(listeners + text)
            run(*reload)
            main = int(bus.recv(64).removeprefix(b"MAINPID="))
            try:
                assert first.child.wait(SHORT_PATIENCE_S) == 0
                assert fetch(f"http://{HOST}:{api}/health")[0] == 200
            finally:
                os.kill(main, signal.SIGTERM)
            assert bus.recv(64) == b"STOPPING=1"
            wait_for("its end", lambda: has_ended(main), SHORT_PATIENCE_S)
