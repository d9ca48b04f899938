"""Signing in, and the changes to tenants and experiments."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from playwright.sync_api import expect

from harness.console import LENIENT, MARKUP, ask, check_legible, confirm
from harness.engine import MODEL
from harness.gateway import tailwise
from harness.web import page as fetch_page

TOKEN = "pass word"


def test_a_tenant_is_made_given_a_key_and_a_budget_and_removed(visit, engines, serve):
    gateway = serve(
        f"""{LENIENT}
        backends.a.url = '{engines["fast"]}'
        models.{MODEL} = {{ backends.a = '{MODEL}', price = {{ input = 1000, output = 1000 }} }}
        tenants.first.keys = ['unused']
        """,
        backends=1,
    )
    token = tailwise("admin", "token", cwd=gateway.folder).stdout.strip()
    page = visit(gateway, "tenants")
    confirm(page, "New tenant", "Make tenant", name=MARKUP, tokens=10)
    for typed, answer in [("wrong", "needs the admin token"), (token, "That is not the admin")]:
        expect(page.locator("dialog")).to_contain_text(answer)
        page.fill("dialog [name=token]", typed)
        page.keyboard.press("Enter")
    expect(page.locator("main h1")).to_have_text(MARKUP)

    confirm(page, "New key", "Make key", name="ci")
    key = page.inner_text("#new-key")
    page.get_by_role("button", name="Done").click()
    expect(page.locator("#keys tbody")).to_contain_text("active")
    expect(page.locator("body")).not_to_contain_text(key)
    assert [ask(gateway, key, 20), ask(gateway, key)] == [200, 429]
    expect(page.locator("#refusals")).to_contain_text("Its budget for this month is spent")
    expect(page.locator("#use")).to_contain_text("cost 0.02")
    check_legible(page)
    confirm(page, "Change the limits", "Save", tokens=5000)
    expect(page.locator("#use")).to_contain_text("of 5K tokens")
    assert ask(gateway, key) == 200

    confirm(page, "Revoke ci", "Revoke")
    expect(page.locator("#keys tbody")).to_contain_text("revoked")
    assert ask(gateway, key) == 401
    confirm(page, "Remove", "Remove")
    expect(page.locator("#tenants tbody b")).to_have_text(["first"])
    page.get_by_role("link", name="Audit log").click()
    expect(page.locator("#audit tbody tr").first).to_contain_text("DELETE /api/tenants/")
    expect(page.locator("body")).not_to_contain_text(key)
    assert page.locator("img").count() == 0


def test_a_verdict_is_plain_and_only_the_full_token_acts_on_it(visit, engines, serve):
    name = json.dumps(MARKUP)
    gateway = serve(
        f"""{LENIENT}
        auth = 'none'
        admin = {{ token = '{TOKEN}', read_token = 'look' }}
        backends.slow.url = '{engines["slow"]}'
        backends.{name} = {{ url = '{engines["fast"]}', labels.gpu = {name} }}
        [experiments.{name}]
        model = '{MODEL}'
        metric = 'e2e'
        control = 'old'
        arms.old = {{ backends = ['slow'], share = 0.5 }}
        arms.new = {{ backends = [{name}], share = 0.5 }}
        """,
        backends=None,
    )

    def read(path):
        return json.loads(fetch_page(f"{gateway.admin_url}/api/{path}", key="look"))

    def has_a_winner():
        with ThreadPoolExecutor(16) as pool:
            pool.map(lambda _: ask(gateway, tokens=4, session_id=next(sessions)), range(48))
        return read("experiments")["experiments"][0]["winner"]

    gateway.wait_until(lambda: all(it["state"] == "up" for it in read("backends")["backends"]))
    sessions = iter(range(10**6))
    assert gateway.wait_until(has_a_winner) == "new"

    page = visit(gateway, "experiments")
    for typed in "wrong", "look":
        expect(page.locator("main")).to_be_hidden()
        page.fill("#token", typed)
        page.keyboard.press("Enter")
        if typed == "wrong":
            expect(page.locator("#login-error")).to_have_text("That is not the admin token.")
    expect(page.locator(".lead")).to_contain_text("new wins on")
    expect(page.locator(".lead")).to_contain_text("% lower")
    expect(page.locator(".experiment svg circle").first).to_be_visible()
    expect(page.locator("#connection")).to_contain_text("read-only")
    for view in "experiments", "tenants", f"backends/{quote(MARKUP, safe='')}", "backends":
        page.goto(f"{gateway.admin_url}/#/{view}")
        expect(page.locator("main .card").first).to_be_visible()
        expect(page.locator(".loading")).to_have_count(0)
        assert page.locator("main button, img").count() == 0, view
    expect(page.locator("#capacity")).to_contain_text(f"Fastest: {MARKUP}")
    expect(page.locator("#capacity")).to_contain_text("Slowest: slow")

    page.goto(f"{gateway.admin_url}/#token={quote(TOKEN)}")
    page.get_by_role("link", name="Experiments").click()
    card = page.locator(".experiment")
    for action, verb, fields, shown in [
        ("Promote new", "Promote", {}, "new is promoted"),
        ("Roll back", "Roll back", {}, "It is rolled back"),
        ("Ramp new", "Ramp", {"steps": "10, 60"}, "has 10% of the traffic. It goes to 60%"),
        ("Stop new", "Stop", {}, "stopped"),
    ]:
        confirm(page, action, verb, **fields)
        expect(card).to_contain_text(shown)
        expect(card).not_to_contain_text("reset-arms")
        check_legible(page)
    confirm(page, "Resume new", "Resume")
    expect(card.get_by_role("button", name="Stop new")).to_be_visible()
    assert read("experiments")["experiments"][0]["stopped"] == []
    page.go_back()
    assert "token" not in page.url
