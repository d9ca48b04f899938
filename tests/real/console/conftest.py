"""The dashboard in Chromium, over emulated engines."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.engine import MODEL
from harness.gateway import BINARY, Gateway, tailwise
from harness.process import Process, free_port
from harness.requests import chat

MARKUP = "<img src=x onerror=alert(1)>/&amp;"
TOKEN = "pass word"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, cleanup):
    """Opens a dashboard. The test fails if it throws, breaks its policy, or calls elsewhere."""
    faults = []

    def open_page(gateway, **options):
        page = cleanup.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(gateway.admin_url) or faults.append(it.url))
        page.goto(gateway.admin_url)
        return page

    yield open_page
    assert not faults


@pytest.fixture
def emulator(cleanup, tmp_path):
    def start():
        port = free_port()
        command = [BINARY, "emulate", "--profile", "vllm-4090", "--model", MODEL, "--speed", 20]
        command += ["--listen", f"127.0.0.1:{port}"]
        process = cleanup.enter_context(Process(command, tmp_path / f"{port}.log"))
        process.logged("tailwise serve")
        return process, f"http://127.0.0.1:{port}"

    return start


@pytest.fixture
def serve(cleanup, tmp_path):
    def start(config):
        (tmp_path / "tailwise.toml").write_text(config)
        gateway = cleanup.enter_context(Gateway(tmp_path, "--config", tmp_path / "tailwise.toml"))
        gateway.wait_until_listening()
        return gateway

    return start


def luminance(colour):
    red, green, blue = [(int(it) / 255) ** 2.2 for it in re.findall(r"\d+", colour)[:3]]
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05


def test_the_demo_is_alive_and_legible_in_light_and_dark_and_on_a_phone(visit, cleanup, tmp_path):
    demo = cleanup.enter_context(Gateway(tmp_path, verb="demo"))
    demo.wait_until_ready(backends=6)
    for scheme, width in [("light", 1280), ("dark", 1280), ("light", 360)]:
        page = visit(demo, color_scheme=scheme, viewport={"width": width, "height": 800})
        expect(page.locator("#status h2")).to_contain_text("holding")
        expect(page.locator("#backends tbody tr")).to_have_count(6)
        expect(page.locator("#tenants tbody b")).to_have_text(["chat", "nightly", "search"])
        expect(page.locator("#curves svg")).to_have_count(4)
        expect(page.locator("#experiments")).to_contain_text("vllm (control)")
        expect(page.locator("#experiments svg circle").first).to_be_visible()
        expect(page.locator("#status p")).not_to_have_text(page.inner_text("#status p"))

        page.locator("#requests button.link").first.click()
        expect(page.locator("#requests .detail")).to_contain_text("Predicted TTFT")
        assert not re.search(r"undefined|NaN|null|\[object", page.inner_text("main"))
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        style = "([query, key]) => getComputedStyle(document.querySelector(query))[key]"
        card = luminance(page.evaluate(style, ["#status", "backgroundColor"]))
        assert (card < 0.5) == (scheme == "dark")
        for query in ["h1", "small", ".good", ".link"]:
            ink = luminance(page.evaluate(style, [query, "color"]))
            assert max(ink, card) / min(ink, card) >= 4.5, query
        page.screenshot(path=tmp_path / f"{scheme}-{width}.png", full_page=True)
        page.close()


def test_it_says_what_is_empty_why_the_slo_fails_and_when_it_is_stale(visit, emulator, serve):
    engine, url = emulator()
    gateway = serve(f"backends.only.url = '{url}'\nslo.ttft = '0.001ms'")
    page = visit(gateway)
    expect(page.locator("#status h2")).to_have_text("No traffic")
    expect(page.locator("#tenants")).to_contain_text("tailwise key new")
    expect(page.locator("#experiments")).to_contain_text("No experiment is running")
    expect(page.locator("main .empty")).to_have_count(4)

    for _ in range(5):
        chat(gateway.client, stream=True)
    expect(page.locator("#status")).to_contain_text("0 of 5 requests met it")
    expect(page.locator("#status h2")).to_have_text("The SLO is not holding")
    expect(page.locator("#status li").first).to_contain_text("of misses")
    page.select_option("#window", "24h")
    expect(page.locator("#status")).to_contain_text("in the last 24 hours")

    engine.kill()
    expect(page.locator("#status")).to_contain_text("Down: only.")
    gateway.kill()
    expect(page.locator("#connection")).to_contain_text("does not answer. These figures are from")


def test_it_works_behind_the_token_and_names_stay_text(visit, emulator, serve):
    name = json.dumps(MARKUP)
    gateway = serve(f"""
        admin.token = {json.dumps(TOKEN)}
        backends.a.url = '{emulator()[1]}'
        backends.{name} = {{ url = '{emulator()[1]}', labels.gpu = {name} }}
        tenants.{name}.keys = ['unused']
        [experiments.{name}]
        model = '{MODEL}'
        control = 'a'
        arms.a = {{ backends = ['a'], share = 0.5 }}
        arms.{name} = {{ backends = [{name}], share = 0.5 }}
    """)
    page = visit(gateway)
    expect(page.locator("#login")).to_be_visible()
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    expect(page.locator("#login-error")).to_have_text("That is not the admin token.")
    expect(page.locator("main")).to_be_hidden()
    page.fill("#token", TOKEN)
    page.press("#token", "Enter")

    for number in range(30):
        chat(gateway.client, stream=True, extra_headers={"x-session-id": str(number)})
    for section in ["backends", "tenants", "curves", "experiments", "requests"]:
        expect(page.locator(f"#{section}")).to_contain_text(MARKUP)
    stop = "it => api(`experiments/${it}/arms/${it}/stop`, 'POST')"
    page.evaluate(stop, page.evaluate("encodeURIComponent", MARKUP))
    page.reload()
    expect(page.locator("#status")).to_contain_text(f"The arm {MARKUP} of {MARKUP} is stopped.")
    assert page.locator("img").count() == 0
    assert page.url == f"{gateway.admin_url}/"

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#experiments")).to_contain_text("epoch 3")
    expect(page.locator("#status")).not_to_contain_text("is stopped")


def test_with_tenants_it_asks_for_the_token_only_for_a_change_and_a_link_gives_it(
    visit, emulator, serve
):
    gateway = serve(f"""
        backends.a.url = '{emulator()[1]}'
        backends.b.url = '{emulator()[1]}'
        tenants.t.keys = ['unused']
        [experiments.x]
        model = '{MODEL}'
        control = 'a'
        arms.a = {{ backends = ['a'], share = 0.5 }}
        arms.b = {{ backends = ['b'], share = 0.5 }}
    """)

    def admin(*words):
        done = tailwise("admin", *words, "--url", gateway.admin_url, cwd=gateway.folder)
        done.check_returncode()
        return done.stdout.strip()

    def press_resume(page):
        expect(page.locator("#status")).to_contain_text("is stopped")
        expect(page.locator("#login")).to_be_hidden()
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Resume").click()

    admin("stop-arm", "x", "b")
    page = visit(gateway)
    press_resume(page)
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    expect(page.locator("#login-error")).to_have_text("That is not the admin token.")
    page.fill("#token", admin("token"))
    page.press("#token", "Enter")
    expect(page.locator("#experiments")).to_contain_text("epoch 3")
    expect(page.locator("#login")).to_be_hidden()

    admin("stop-arm", "x", "b")
    page = visit(gateway)
    page.goto(admin("dashboard"))
    press_resume(page)
    expect(page.locator("#experiments")).to_contain_text("epoch 5")
    assert page.url == f"{gateway.admin_url}/"
