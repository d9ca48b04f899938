"""The console in Chromium, over emulated engines."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.console import Emulator
from harness.gateway import Gateway

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="package")
def engines(tmp_path_factory):
    """Two that the tests share. A long reply keeps the slow one busy for 20 minutes."""
    folder = tmp_path_factory.mktemp("emulators")
    with Emulator(folder, speed=50) as fast, Emulator(folder, speed=0.1) as slow:
        for engine in fast, slow:
            engine.logged("tailwise serve")
        yield {"fast": fast.url, "slow": slow.url}


@pytest.fixture
def serve(cleanup, tmp_path):
    def start(config, backends):
        (tmp_path / "tailwise.toml").write_text(config)
        gateway = cleanup.enter_context(Gateway(tmp_path, "--config", tmp_path / "tailwise.toml"))
        gateway.wait_until_listening()
        if backends:
            gateway.wait_until_ready(backends)
        return gateway

    return start


@pytest.fixture
def visit(browser, cleanup):
    """Opens a view. The test fails if the page throws, breaks its policy, or calls elsewhere."""
    faults = []

    def open_page(gateway, view="", **options):
        page = cleanup.enter_context(browser.new_context(**options)).new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(gateway.admin_url) or faults.append(it.url))
        page.goto(f"{gateway.admin_url}/#/{view}")
        return page

    yield open_page
    assert not faults
