"""The page in headless Chromium, against a real server.

What a tiny model cannot be made to say, and a cluster's figures, are put in place of the server's replies.
"""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from served import Server, text_model

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=60_000)

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>&amp;</b>'


@pytest.fixture(scope="module")
def url(checkpoint, tmp_path_factory):
    folder = text_model(checkpoint("granite"), tmp_path_factory.mktemp("page"))
    flags = ["--workers", "2", "--threads", "2", "--placement", "whole", "--name", HTML]
    with Server(folder, *flags, key=KEY) as server:
        yield server.url


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-quic"]  # Playwright itself turns off background networking
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
        yield browser


@pytest.fixture
def locked(browser, url):
    """The page as it opens. It must throw nothing, keep to its security policy, and call no other site."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(f"{url}/") or faults.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert not faults


@pytest.fixture
def page(locked):
    unlock(locked, KEY)
    expect(locked.locator("#state")).to_have_text("ready")
    return locked


def unlock(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def ask(page, text):
    """Returns the request's body and the answer's element."""
    page.fill("#prompt", text)
    with page.expect_request(CHAT) as sent:
        page.press("#prompt", "Enter")
    return sent.value.post_data_json, page.locator(".assistant").last


def finished(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def script(page, *events):
    """Answer the next question with these deltas, chunks or words."""
    body = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    page.route(CHAT, lambda route: route.fulfill(body=f": keep-alive\n\n{body}"), times=1)


def delta(**parts):
    return {"choices": [{"delta": parts}]}


END = ({"choices": [], "usage": {"completion_tokens": 2}}, "[DONE]")


def test_a_chat_from_the_key_to_the_figures(locked, url):
    page = locked
    expect(page.locator("#state")).to_have_text("locked")
    unlock(page, "wrong")
    expect(page.locator("#unlock")).to_contain_text("refused")
    unlock(page, KEY)
    expect(page.locator("#state")).to_have_text("ready")
    page.click("#settings summary")
    for field, value in {"#system": "Be brief.", "#temperature": "0", "#max-tokens": "70"}.items():
        page.fill(field, value)

    body, answer = ask(page, "Hello")
    system, hello = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
    options = {"messages": [system, hello], "temperature": 0, "max_tokens": 70}
    assert body.items() >= options.items()
    expect(finished(answer).locator(".ending")).to_contain_text(re.compile("^70 tokens.*cut at"))
    client = {"headers": {"Authorization": f"Bearer {KEY}"}}
    reply = page.request.post(f"{url}/v1/chat/completions", data=options, **client).json()
    said = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}

    _, answer = ask(page, "x" * 3000)
    expect(answer.locator(".error")).to_contain_text("2,560")
    expect(page.locator("#prompt")).to_have_value("x" * 3000)
    body, answer = ask(finished(answer).page, "More")
    assert body["messages"] == [system, hello, said, {"role": "user", "content": "More"}]

    finished(answer)
    stats = page.request.get(f"{url}/stats", **client).json()
    assert stats["reusable_tokens"] > 0
    expect(page.locator("#reusable")).to_have_text(f"{stats['reusable_tokens']:,}")
    expect(page.locator("#peak")).to_have_text(re.compile("[1-9]"))
    loads = [sum(worker) for worker in zip(*stats["expert_load"]["by_worker"], strict=True)]
    busiest = f"worker {loads.index(max(loads))} ({2 * max(loads) / sum(loads):.2f}×)"
    expect(page.locator("#by-worker output")).to_contain_text(busiest)

    page.click("#new-chat")
    expect(page.locator("#log")).to_be_empty()
    assert ask(page, "Hello")[0]["messages"] == [system, hello]


def test_stop_ends_an_answer_that_is_streaming(page):
    # Several answers at once flood the page, and last far longer than a click takes.
    endless = {"ignore_eos": True, "n": 6}
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    _, answer = ask(page, "Hello")
    expect(answer.locator(".text")).not_to_be_empty()
    with page.expect_event("requestfailed"):
        page.click("#stop")
    expect(answer.locator(".ending")).to_have_text("stopped")
    expect(page.locator("#send")).to_be_visible()


def test_html_stays_text_and_reasoning_stands_apart(page):
    marked = f"{HTML} **{HTML}** `{HTML}`\n```html\n{HTML}\n```"
    script(page, delta(reasoning_content=HTML), *(delta(content=letter) for letter in marked), *END)
    answer = finished(ask(page, HTML)[1])
    assert answer.locator(".text").text_content() == f"{HTML} {HTML} {HTML}{HTML}"
    for place in (".reasoning div", ".text strong", ".text code", ".text pre", ".user", "#model"):
        assert page.locator(place).text_content() == HTML

    script(page, delta(content=HTML), {"error": {"message": HTML}})
    body, answer = ask(page, "Again")
    assert body["messages"][1] == {"role": "assistant", "content": marked}
    expect(finished(answer).locator(".error")).to_have_text(HTML)
    expect(answer.locator(".text")).to_have_text(HTML)
    assert page.locator("img, body script, #log b, header b").count() == 0

    script(page, delta(content="Half"))
    expect(ask(page, "Again")[1].locator(".error")).to_contain_text("closed before")


def test_the_heat_map_of_a_cluster_on_a_phone(page, url):
    stats = page.request.get(f"{url}/stats", headers={"Authorization": f"Bearer {KEY}"}).json()
    counts = [[100] * 256 for _ in range(58)]
    counts[57][200:202] = 200, 0
    stats["expert_load"] = {"by_worker": counts, "by_expert": [[0]] * 58}
    page.route("**/stats", lambda route: route.fulfill(json=stats))
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("#by-expert output")).to_have_text("no tokens routed")

    canvas = page.locator("#by-worker canvas")
    x = canvas.bounding_box()["width"] - 2  # rows are 3 pixels high
    canvas.hover(position={"x": x, "y": 200 * 3 + 1})
    expect(page.locator("#by-worker output")).to_have_text("worker 200, layer 57: 200 (2.00×)")
    pixel = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    even, busy, idle = (canvas.evaluate(pixel, [x, row * 3 + 1]) for row in (199, 200, 201))
    assert busy[0] > even[0] + 100 and idle[2] > even[2] + 100  # orange, grey and blue
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    stats["expert_load"] = None
    expect(page.locator("#no-experts")).to_be_visible()
    page.route("**/stats", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("unreachable")
