"""The questions of an operator on call, each put to a fleet with a fault."""

import re

from playwright.sync_api import expect

from harness.console import LENIENT, Emulator, ask, begin, check_legible, confirm, finish
from harness.gateway import tailwise
from harness.scripted import Scripted

LONG = 16_000


def test_an_overload_shows_before_any_request_ends_and_is_explained_after_it(
    visit, engines, serve, cleanup
):
    gateway = serve(
        f"""{LENIENT}
        models.smollm2.policy = 'least-requests'
        limits.queue_timeout = '10m'
        backends.only = {{ url = '{engines["slow"]}', slots = 1 }}
        tenants.bulk.keys = ['bulk']
        tenants.chat = {{ keys = ['chat'], slo.ttft = '200ms' }}
        """,
        backends=1,
    )
    page = visit(gateway)
    expect(page.locator("#status h1")).to_have_text("No traffic")
    expect(page.locator("#capacity")).to_contain_text("Not measured yet")

    hog = begin(gateway, "bulk", LONG)
    held = hog.getresponse()
    waiting = begin(gateway, "chat", 1, request_id="late-1", session_id="alice's chat")
    expect(page.locator("#status h1")).to_have_text("The SLO is not holding")
    expect(page.locator("#status")).to_contain_text("1 request has not ended and is already late")
    expect(page.locator("#status")).to_contain_text("full, mostly with requests of tenant bulk")
    expect(page.locator("#now strong")).to_have_text(["1", "1", "1"])
    page.get_by_role("link", name="See them").click()
    expect(page.locator("#running tbody tr")).to_contain_text(["queued, late"])
    page.get_by_role("link", name="late-1").click()
    expect(page.locator("#why")).to_contain_text("It has had no token for")

    held.close()
    hog.close()
    assert finish(waiting) == 200
    expect(page.locator("#why")).to_contain_text("Its first token took")
    expect(page.locator("#why")).to_contain_text("behind 1 request of tenant bulk")
    expect(page.locator(".waterfall")).to_contain_text("In the queue")
    check_legible(page)
    said = tailwise("explain", "late-1", "--url", gateway.admin_url, cwd=gateway.folder).stdout
    assert said.startswith(page.inner_text("#why .lead"))

    assert ask(gateway, "bulk", 1) == 200
    page.keyboard.press("/")
    page.keyboard.type("alice's chat\n")
    expect(page.locator("#ended tbody code")).to_have_text(["late-1"])
    page.go_back()
    expect(page.locator("#search [name=q]")).to_have_value("")
    page.get_by_role("link", name="Overview").click()
    status = page.locator("#status")
    gateway.wait_until(lambda: ask(gateway, "bulk", 1) and "It recovered at" in status.inner_text())
    expect(page.locator("#events li")).to_contain_text(["recovered after", "stopped holding"])


def test_a_backend_that_is_down_has_its_cause_and_a_timeline(
    visit, engines, serve, cleanup, tmp_path
):
    doomed = cleanup.enter_context(Emulator(tmp_path, speed=50))
    locked = cleanup.enter_context(Scripted())
    locked.pages["/v1/models"] = 401
    gateway = serve(
        f"""{LENIENT}
        backends.well.url = '{engines["fast"]}'
        backends.doomed.url = '{doomed.url}'
        backends.locked.url = '{locked.url}'
        """,
        backends=2,
    )
    page = visit(gateway)
    expect(page.locator("#status")).to_contain_text(re.compile("locked is down.*Since.*api_key"))
    doomed.kill()
    page.locator("#status").get_by_role("link", name="doomed").click()
    expect(page.locator("#state")).to_contain_text(re.compile(r"Since \d.*refused", re.I))
    expect(page.locator("#events")).to_contain_text("doomed is down")
    check_legible(page)
    cleanup.enter_context(Emulator(tmp_path, speed=50, port=doomed.port))
    expect(page.locator("#events li").first).to_contain_text("doomed is up again")

    page.goto(f"{gateway.admin_url}/#/backends")
    row = page.locator("#backends tr", has_text="well")
    row.get_by_role("button").press("Enter")
    expect(page.locator("dialog")).to_contain_text("Drain well?")
    page.keyboard.press("Escape")
    expect(row.get_by_role("button")).to_be_focused()
    assert gateway.metric("tailwise_backend_draining") == 0
    confirm(page, "Drain well", "Drain")
    expect(row).to_contain_text("drained")
    assert gateway.metric("tailwise_backend_draining") == 1
    confirm(page, "Resume well", "Resume")
    expect(row.get_by_role("button")).to_have_text("Drain")
    assert gateway.metric("tailwise_backend_draining") == 0

    gateway.kill()
    expect(page.locator("#connection")).to_contain_text("does not answer. These figures are from")


def test_a_tenants_429s_are_put_down_to_its_cap_or_its_rate(visit, engines, serve, cleanup):
    gateway = serve(
        f"""{LENIENT}
        backends.only.url = '{engines["slow"]}'
        tenants.capped = {{ keys = ['capped'], max_concurrency = 1, max_queue = 0 }}
        tenants.rated = {{ keys = ['rated'], requests_per_minute = 1, tokens_per_minute = 9000 }}
        """,
        backends=1,
    )
    cleanup.enter_context(begin(gateway, "capped", LONG).getresponse())
    assert ask(gateway, "capped") == 429
    while ask(gateway, "rated", 1) != 429:
        pass
    page = visit(gateway, "tenants")
    expect(page.locator("#tenants")).to_contain_text("1 by rate")
    page.get_by_role("link", name="capped").click()
    expect(page.locator("#refusals")).to_contain_text("It is at its cap of 1 at once")
    expect(page.locator("#refusals")).to_contain_text("no more may wait (max_queue)")
    expect(page.locator("#keys")).to_contain_text("The config file has this tenant")
    page.goto(f"{gateway.admin_url}/#/tenants/rated")
    expect(page.locator("#refusals")).to_contain_text("a minute (requests_per_minute)")
    check_legible(page)
    page.get_by_role("link", name="See them").click()
    expect(page.locator("#ended tbody tr")).to_contain_text(["rate_limit_exceeded"])
