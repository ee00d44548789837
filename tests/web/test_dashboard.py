import pytest
from playwright.async_api import expect

from layershift.core.request import Sampling
from tests.web.harness import HELLO, Gate, ask_page, open_page, run_server

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
SETTINGS = {"sampling": Sampling(temperature=0), "context": 256}


@pytest.fixture
async def page():
    async with open_page() as page:
        yield page


async def test_layers_move_while_a_reply_streams(page):
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    async with run_server(**SETTINGS) as server:
        expected = "".join([chunk.text async for chunk in server.engine.chat(HELLO)])
        gate = Gate(server.engine)
        await page.goto(server.url)
        await expect(page.locator(".layer")).to_have_count(6)
        await ask_page(page, "Hello")
        await expect(page.locator(".assistant .text")).not_to_be_empty()

        await page.get_by_label("End layer of shard 0").press("ArrowLeft")
        await expect(page.locator(".layer.moving")).to_have_count(1)
        await page.get_by_role("button", name="Move layers").click()
        await expect(page.locator("#resize-outcome")).to_contain_text("Moved 1 layer")
        await expect(page.locator(".card .held strong")).to_have_text(["2 layers", "4 layers"])
        assert server.ends() == [2, 6]

        gate.opened.set()
        await expect(page.locator(".assistant .footnote")).to_contain_text("tokens")
        assert await page.locator(".assistant .text").text_content() == expected
        assert complaints == []


async def test_refusals_are_explained_and_a_reply_can_be_stopped(page):
    async with run_server(**SETTINGS) as server:
        gate = Gate(server.engine)
        await page.goto(server.url)
        await page.get_by_label("Boundaries").fill("4, 2")
        await page.get_by_label("Boundaries").press("Enter")
        _, refusal = await server.post("/admin/resize", {"boundaries": [4, 2]})
        await expect(page.locator("#resize-outcome")).to_have_text(refusal["error"]["message"])

        await ask_page(page, "Hello")
        await expect(page.locator(".assistant .text")).not_to_be_empty()
        await ask_page(page, "/resize 9")
        await expect(page.locator(".entry.error")).to_be_visible()
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator(".assistant .footnote")).to_contain_text("Stopped")
        assert gate.abandoned == 1
        await page.get_by_role("button", name="New chat").click()
        await expect(page.locator(".entry")).to_have_count(0)


async def test_markup_stays_text_and_a_phone_does_not_scroll_sideways(page):
    await page.set_viewport_size({"width": 360, "height": 700})
    async with run_server(alias=MARKUP, **SETTINGS) as server:
        response = await page.goto(server.url)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        await expect(page.locator("#model-name")).to_have_text(MARKUP)
        await ask_page(page, MARKUP)
        await expect(page.locator(".user .text")).to_have_text(MARKUP)
        await expect(page.locator("b")).to_have_count(0)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_loading_disconnected_and_back_again(page):
    state = page.locator("#state")
    async with run_server(start=False, **SETTINGS) as server:
        await page.goto(server.url)
        await expect(state).to_have_text("Loading")
        await server.engine.start()
        await expect(state).to_have_text("Serving")
    await expect(state).to_have_text("Disconnected")
    await expect(page.get_by_role("button", name="Move layers")).to_be_disabled()
    async with run_server(port=server.port, alias="another", boundaries=[1, 6], **SETTINGS):
        await expect(page.locator("#model-name")).to_have_text("another")
        await expect(page.get_by_label("Boundaries")).to_have_value("1, 6")
        await ask_page(page, "Hello")
        await expect(page.locator(".assistant .footnote")).to_contain_text("token")
