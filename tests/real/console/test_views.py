"""Every view of the demo, in light and dark and on a phone."""

import re

import pytest
from playwright.sync_api import expect

from harness.console import ask, check_legible
from harness.gateway import Gateway

VIEWS = {
    "": "#period svg",
    "?window=24h": "#period svg",
    "backends": "#curves svg",
    "backends/emulated-vllm-4090": "#figures",
    "requests": "#ended tbody",
    "requests/mine": ".waterfall",
    "tenants": "#tenants tbody",
    "tenants/search": "#limits",
    "experiments": ".experiment .charts table",
    "events": ".timeline",
    "audit": "#audit",
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("demo"), verb="demo") as gateway:
        gateway.wait_until_ready(backends=6)
        ask(gateway, "demo-chat", model="emulated", request_id="mine")
        yield gateway


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 1280), ("dark", 360)])
def test_every_view_has_its_own_address_and_is_legible(visit, demo, scheme, width):
    page = visit(demo, color_scheme=scheme, viewport={"width": width, "height": 800})
    for view, part in VIEWS.items():
        page.goto(f"{demo.admin_url}/#/{view}")
        expect(page.locator(part).first).to_be_visible()
        expect(page.locator(".loading")).to_have_count(0)
        check_legible(page)
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.findall(r"\d+", background)[0]) < 128) == (scheme == "dark")


def test_selected_text_stays_selected_while_its_section_goes_on_changing(visit, demo):
    page = visit(demo)
    name = page.locator("#backends td a").first
    name.select_text()
    for _ in range(2):
        expect(page.locator("#backends")).not_to_have_text(page.text_content("#backends"))
    assert page.evaluate("getSelection().toString()") == name.inner_text()
