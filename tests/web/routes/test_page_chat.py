"""The dashboard's chat, in a real browser."""

import pytest
from playwright.async_api import expect

from layershift.core.errors import RequestError
from layershift.core.request import Sampling
from layershift.web.auth import Access, Keys
from tests.support import until
from tests.web.harness import ask_page, button, run_server
from tests.web.puppet import Puppet

pytestmark = pytest.mark.browser

STORED = "layershift.chat.1"
MARKUP = '<script>alert(1)</script> <img src=x onerror=alert(1)> <b style="color:red">b</b>'
CODE = 'if a < b:\n\n    print("<b>&amp;")'
NOTE_NEXT_TEXT = """element => new MutationObserver(
  () => (element.dataset.next ??= element.textContent)
).observe(element, { childList: true })"""
MARKDOWN = f"""\
# Title

Some **bold** and `code`.

1. one

2. two
   - [x] nested

```python
{CODE}
```

| a | b |
|---|--:|
| 1 | 2 |

> The end.
"""


@pytest.fixture
def puppet(server):
    return Puppet(server.engine)


def box(page):
    return page.get_by_role("textbox", name="Message")


def texts(page):
    return page.locator(".entry .text")


async def exchange(page, puppet, question, reply):
    puppet.end(reply)
    await ask_page(page, question)
    await expect(page.locator(".last .text")).to_have_text(reply)


async def test_markdown_in_pieces_ends_as_it_would_whole(server, puppet, page):
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await page.goto(server.url)
    await ask_page(page, "Hello")
    reply, news = page.locator(".assistant .text"), page.locator("#chat-news")
    puppet.say(reasoning="Let me see.")
    await expect(page.locator(".reasoning summary")).to_have_text("Thinking…")
    await expect(page.locator(".thoughts")).to_be_hidden()

    head, tail = MARKDOWN.split(" and ")
    puppet.say(head)
    await expect(reply.locator("strong")).to_have_text("bold")
    await reply.locator("strong").select_text()
    puppet.say(f" and {tail}")
    await expect(reply.locator("blockquote")).to_have_text("The end.")
    assert await page.evaluate("`${getSelection()}`") == "bold"
    await expect(news).to_be_empty()

    puppet.end(drafted_tokens=8, accepted_tokens=6)
    await expect(page.locator(".footnote")).to_have_text(
        "11 tokens · 20.0 tokens/s · first after 25 ms · 32 of 40 cached"
        " · 6 of 8 drafts accepted (75%)"
    )
    await expect(news).to_contain_text("Some bold and code.")
    await expect(reply.locator("ol > li")).to_have_count(2)
    await expect(reply.get_by_role("cell")).to_have_text(["1", "2"])
    for name, copied in ("Copy code", CODE), ("Copy reply", MARKDOWN):
        await button(page, name).evaluate(NOTE_NEXT_TEXT)  # it shows only for a moment
        await button(page, name).click()
        await expect(button(page, name)).to_have_attribute("data-next", "Copied")
        assert await page.evaluate("navigator.clipboard.readText()") == copied
    await page.locator(".reasoning summary").click()
    await expect(page.get_by_text("Let me see.")).to_be_visible()

    pieces, whole, redrawn = await page.evaluate(
        """async (text) => {
          const { markdownIn } = await import("./static/markdown.js");
          const [pieces, whole] = [0, 1].map(() => document.createElement("div"));
          const draw = markdownIn(pieces);
          for (let end = 1; end <= text.length; end++) draw(text.slice(0, end));
          markdownIn(whole)(text);
          const html = pieces.innerHTML;
          pieces.firstChild.textContent = "settled";
          draw(`${text}more`);
          return [html, whole.innerHTML, pieces.firstChild.textContent !== "settled"];
        }""",
        MARKDOWN + MARKDOWN.replace("\n", "\r\n"),
    )
    assert pieces == whole
    assert not redrawn


async def test_markup_stays_text_and_only_safe_links_are_links(server, puppet, page):
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(server.url)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    plain = [
        MARKUP,
        "<div>\n<!-- note -->\n</div>",
        "[a](javascript:alert(1)) [b](JaVaScRiPt&colon;x) <javascript:x> [c](data:text/html,x)",
        "![d](/static/pixel.png) [e](/admin/shards)",
        "[f]: nowhere",
        "w" * 300,
    ]
    links = f"[safe]({server.url}/health) ![cat]({server.url}/pixel.png)"
    puppet.say(reasoning=MARKUP)
    puppet.end("\n\n".join([*plain, links, f"```<i>\n{'x' * 300}\n```"]))
    await ask_page(page, MARKUP)
    await expect(page.locator(".last .text > p")).to_have_text(
        [*plain, "safe Image: cat"], use_inner_text=True
    )
    await expect(page.locator(".user .text, .thoughts")).to_have_text([MARKUP, MARKUP])
    await expect(page.locator(".entry a")).to_have_text(["safe", "Image: cat"])
    await expect(page.locator(".entry a").first).to_have_attribute("rel", "noopener noreferrer")

    puppet.fail(RequestError(MARKUP))
    await ask_page(page, "Again")
    await expect(page.locator(".entry.error .text")).to_have_text(MARKUP)
    await ask_page(page, f"/help {MARKUP}")
    await expect(page.locator(".entry.notice .text")).to_contain_text(MARKUP)
    await expect(page.locator(".entry :is(script, img, b, i)")).to_have_count(0)
    assert not [url for url in fetched if "pixel" in url]
    assert await page.locator("#transcript").evaluate("e => e.scrollWidth === e.clientWidth")
    assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_the_view_follows_until_the_reader_scrolls_up(server, puppet, page):
    await page.goto(server.url)
    await ask_page(page, "Hello")
    lines = "line\n\n" * 60
    puppet.say(f"{lines}first\n\n")
    await expect(page.get_by_text("first", exact=True)).to_be_in_viewport()
    await page.locator("#transcript").evaluate("e => e.scrollTop = 0")
    puppet.say(f"{lines}second\n\n")
    await expect(page.get_by_text("second", exact=True)).to_be_attached()
    assert await page.locator("#transcript").evaluate("e => e.scrollTop") == 0
    await button(page, "↓ Latest").click()
    puppet.say(f"{lines}third")
    await expect(page.get_by_text("third", exact=True)).to_be_in_viewport()


async def test_settings_stop_regenerate_and_refusals(server, puppet, page):
    await page.goto(server.url)
    await button(page, "Settings").click()
    await expect(page.get_by_label("Top k")).to_have_attribute("placeholder", f"{Sampling().top_k}")
    await page.get_by_label("System prompt").fill("Be brief.")
    await page.get_by_label("Temperature").fill("warm")
    await ask_page(page, "Hello")
    await expect(page.locator(".entry")).to_contain_text(["temperature"])
    await expect(box(page)).to_have_value("Hello")

    await page.get_by_label("Temperature").fill("0,25")
    await page.get_by_label("Max tokens").fill("7")
    await box(page).press("Enter")
    puppet.say("Half")
    await expect(texts(page)).to_have_text(["Hello", "Half"])
    assert (puppet.requests[-1].sampling.temperature, puppet.requests[-1].max_tokens) == (0.25, 7)
    await button(page, "Stop").click()
    await expect(page.locator(".footnote")).to_contain_text("Stopped")
    first = puppet.prompt
    assert "Be brief." in first

    puppet.fail(RequestError("Not now."))
    await button(page, "Regenerate").click()
    await expect(texts(page)).to_have_text(["Hello", "Half", "Not now."])
    puppet.end("Whole")
    await button(page, "Regenerate").click()
    await expect(page.locator(".last .text")).to_have_text("Whole")
    assert puppet.prompt == first

    await ask_page(page, "Refused")
    await box(page).fill("Typed since")
    puppet.fail(RequestError("Too long."))
    await expect(box(page)).to_have_value("Refused\n\nTyped since")
    await button(page, "New chat").click()
    await expect(texts(page)).to_have_count(0)
    await button(page, "Bring back the last chat").click()
    await expect(texts(page)).to_have_text(["Hello", "Whole", "Too long."])


async def test_commands_are_completed_and_enter_waits_for_the_ime(server, puppet, page):
    await page.goto(server.url)
    options = page.get_by_role("listbox", name="Commands").get_by_role("option")
    await box(page).fill("日本")
    await expect(button(page, "Send")).to_be_enabled()
    await box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    await box(page).press("Shift+Enter")
    await expect(box(page)).to_have_value("日本\n")
    await box(page).press("Enter")
    await until(lambda: puppet.requests)

    await box(page).press_sequentially("/re")
    await expect(options).to_contain_text(["/resize", "/reset"])
    await box(page).press("ArrowDown")
    await expect(options.last).to_have_attribute("aria-selected", "true")
    await box(page).press("ArrowUp")
    await box(page).press("Tab")
    await page.keyboard.type("2\n")
    await expect(page.locator(".entry.notice")).to_contain_text("Moved 1 layer")
    assert server.ends() == [2, 6]

    await ask_page(page, "/resize 99")
    await expect(page.locator(".entry.error")).to_be_visible()
    await expect(box(page)).to_have_value("/resize 99")
    await expect(button(page, "Stop")).to_be_visible()
    await box(page).fill("/")
    await box(page).press("Escape")
    await expect(options).to_have_count(0)
    await ask_page(page, "/reset")
    await expect(page.get_by_text("Talk to your model")).to_be_visible()
    await exchange(page, Puppet(server.engine), "Afresh", "Yes")


async def test_nothing_is_lost_to_a_reload_or_a_restart(page):
    page.provoked += ["WebSocket connection to", "net::ERR_", "status of 503"]
    async with run_server() as server:
        puppet = Puppet(server.engine)
        await page.goto(server.url)
        await ask_page(page, "One")
        puppet.say("Uno")
        await expect(texts(page)).to_have_text(["One", "Uno"])
        await box(page).fill("Two")
        await page.reload()
        await expect(texts(page)).to_have_text(["One", "Uno"])
        await expect(page.locator(".footnote")).to_have_text("Interrupted")
        await expect(box(page)).to_have_value("Two")
        Puppet(server.engine).say("Dos")
        await box(page).press("Enter")
        await expect(texts(page)).to_have_text(["One", "Uno", "Two", "Dos"])
    await expect(page.locator(".last .footnote")).to_have_text("Interrupted")
    await ask_page(page, "Three")
    await expect(page.locator(".entry.error").last).to_contain_text("does not answer")
    await expect(box(page)).to_have_value("Three")
    async with run_server(port=server.port) as server:
        puppet = Puppet(server.engine)
        await exchange(page, puppet, "Three", "Tres")
        history = [
            {"role": ("user", "assistant")[index % 2], "content": content}
            for index, content in enumerate(["One", "Uno", "Two", "Dos", "Three"])
        ]
        assert list(puppet.requests[-1].prompt) == list(await server.engine.encode_chat(history))


async def test_two_tabs_keep_their_own_chats(server, puppet, page):
    await page.goto(server.url)
    await exchange(page, puppet, "Shared", "Yes")
    await page.reload()
    other = await page.context.new_page()
    await other.goto(server.url)
    await exchange(other, puppet, "Right", "R")
    await exchange(page, puppet, "Left", "L")
    for tab, own in (other, ["Right", "R"]), (page, ["Left", "L"]):
        await tab.reload()
        await expect(texts(tab)).to_have_text(["Shared", "Yes", *own])


async def test_damaged_newer_and_full_storage(server, puppet, page):
    warning, newer = page.locator("#chat-warning"), "layershift.chat.2"
    partly = '{"entries": [{"role": "user", "text": "Kept"}, 7], "draft": "Typed", "settings": 1}'
    await page.goto(server.url)
    await page.evaluate("key => localStorage[key] = 'later'", newer)
    for stored, kept in ('{"entr', []), (partly, ["Kept"]):
        await page.evaluate("([key, text]) => localStorage[key] = text", [STORED, stored])
        await page.reload()
        await expect(warning).to_contain_text("damaged")
        await expect(texts(page)).to_have_text(kept)
        assert await page.evaluate("key => localStorage[`${key}.damaged`]", STORED) == stored
    await expect(box(page)).to_have_value("Typed")

    await page.evaluate(
        """() => {
          for (const store of [localStorage, sessionStorage])
            for (let size = 2 ** 23; size >= 1; size /= 2)
              try { store[`filler${size}`] = "x".repeat(size) } catch {}
        }"""
    )
    await exchange(page, puppet, "More", "Still here")
    await expect(warning).to_contain_text("storage is full")
    await page.evaluate("sessionStorage.clear()")
    await box(page).fill("Room again")
    await expect(warning).to_be_hidden()
    await page.reload()
    await expect(texts(page)).to_have_text(["Kept", "More", "Still here"])
    await expect(warning).to_be_hidden()
    assert await page.evaluate("key => localStorage[key]", newer) == "later"


async def test_a_message_waits_in_the_box_for_its_key(page):
    async with run_server(access=Access(keys=Keys("user", "root"))) as server:
        puppet = Puppet(server.engine)
        await page.goto(server.url)
        await button(page, "Not now").click()
        for key, text in ("user", "Hello"), ("root", "/resize 2"):
            await ask_page(page, text)
            await page.get_by_label("Key", exact=True).fill(key)
            await button(page, "Use key").click()
            await expect(box(page)).to_have_value(text)
            await box(page).press("Enter")
            if key == "user":
                puppet.end("Hi")
                await expect(page.locator(".last .text")).to_have_text("Hi")
        await expect(page.locator(".entry.notice")).to_contain_text("Moved 1 layer")
        await page.close()
