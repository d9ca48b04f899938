"""Why a request was slow. Its engine holds it until the page has shown it to be late."""

from playwright.sync_api import expect

from harness.console import ask, begin, check_legible, finish
from harness.engine import MODEL
from harness.scripted import Scripted

STRICT = "slo = { ttft = '200ms', tpot = '10m' }\n"


def open_running(page, gateway, request_id):
    page.goto(f"{gateway.admin_url}/#/requests?outcome=running&verdict=missed")
    page.get_by_role("link", name=request_id).click()
    return page.locator("#why .lead")


def test_a_model_load_is_named_and_so_is_the_engines_fault_that_it_reveals(visit, serve, cleanup):
    ollama, model = cleanup.enter_context(Scripted()), f"{MODEL}:latest"
    ollama.pages = {
        "/v1/models": {"data": [{"id": model, "owned_by": "library"}]},
        "/api/version": {"version": "0.12.0"},
        "/api/ps": {"models": []},
    }
    gateway = serve(f"{STRICT}backends.cold.url = '{ollama.url}'", backends=1)
    page = visit(gateway)
    waiting = begin(gateway, model=model, request_id="first")
    expect(page.locator("#status")).to_contain_text("Requests wait for cold to load the model")
    ollama.pages["/api/ps"] = {"models": [{"name": model, "size": 8 << 30, "size_vram": 4 << 30}]}
    why = open_running(page, gateway, "first")
    ollama.statuses.put(200)
    assert finish(waiting) == 200
    expect(why).to_contain_text("Its first token took")
    expect(why).to_contain_text("because cold had to load the model first")

    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#backends")).to_contain_text("spilled to ram", ignore_case=True)
    check_legible(page)
    page.locator("#status").get_by_role("link", name="See it").click()
    expect(page.locator("#state")).to_contain_text("cold has spilled to RAM")
    check_legible(page)


def test_a_slow_backend_proves_to_be_a_cold_cache_once_the_engine_tells(visit, serve, cleanup):
    engine, prompt = cleanup.enter_context(Scripted()), "word " * 4000
    gateway = serve(f"{STRICT}backends.forgetful.url = '{engine.url}'", backends=1)
    engine.statuses.put(200)
    assert ask(gateway, prompt=prompt) == 200
    page = visit(gateway)
    waiting = begin(gateway, prompt=prompt, request_id="again")
    why = open_running(page, gateway, "again")
    expect(why).to_contain_text("because forgetful was slow")
    engine.statuses.put(200)
    assert finish(waiting) == 200
    expect(why).to_contain_text("cache was cold: forgetful had 0 of its 5000 prompt tokens cached")
    check_legible(page)


def test_a_retry_is_put_down_to_the_backend_that_failed(visit, serve, cleanup):
    a = cleanup.enter_context(Scripted())
    b = cleanup.enter_context(Scripted(a.statuses))
    gateway = serve(f"{STRICT}backends = {{ a.url = '{a.url}', b.url = '{b.url}' }}", backends=2)
    page = visit(gateway)
    waiting = begin(gateway, request_id="twice")
    why = open_running(page, gateway, "twice")
    expect(why).to_contain_text("was slow")
    failed = page.locator("#facts [data-key=Backend] dd").inner_text()
    for status in 500, 200:
        a.statuses.put(status)
    assert finish(waiting) == 200
    expect(why).to_contain_text(f"on {failed}, which failed, before a retry")
    expect(page.locator(".waterfall")).to_contain_text("Failed attempts")
    check_legible(page)
    page.goto(f"{gateway.admin_url}/#/requests?backend={failed}")
    expect(page.locator("#ended tbody code")).to_have_text(["twice"])
