import asyncio
import signal
import socket

import aiohttp
import pytest
from playwright.async_api import expect

from tests.cli.harness import MODEL, printed, serve
from tests.web.harness import DEVICES, HELLO, ask_page, open_page, say

QUESTION = "What is the capital of France?"


async def get(http, route):
    async with http.get(route) as response:
        return await response.json()


async def test_flags_and_variables_reach_the_server():
    flags = f"--device {','.join(DEVICES)} --ctx-size 512 -np 3 --temp 0.25"
    ignored = "--jinja -fa on --metrics -sm layer -t -1"
    variables = {
        "LAYERSHIFT_ALIAS": "mine",
        "LAYERSHIFT_BOUNDARIES": "2, 6",
        "LAYERSHIFT_TOP_K": "7",
        "LAYERSHIFT_TEMP": "2",
        "LAYERSHIFT_CORS_ORIGIN": "http://a.example,http://b.example",
    }
    async with serve("-m", MODEL, *flags.split(), *ignored.split(), **variables) as process:
        url = await printed(process)
        async with aiohttp.ClientSession(url, headers={"Origin": "http://b.example"}) as http:
            props, status = await get(http, "/props"), await get(http, "/admin/shards")
    defaults = props["default_generation_settings"]
    assert (props["model_alias"], props["total_slots"], defaults["n_ctx"]) == ("mine", 3, 512)
    assert (defaults["params"]["temperature"], defaults["params"]["top_k"]) == (0.25, 7)
    assert [shard["end"] for shard in status["shards"]] == [2, 6]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_replies_that_outlast_the_drain_end_with_an_error(number):
    async with serve(
        MODEL, "-np", 1, "--drain-timeout", 0.1, LAYERSHIFT_MODEL="overridden.gguf"
    ) as process:
        body = {"messages": HELLO, "stream": True, "ignore_eos": True, "n": 100}
        async with (
            aiohttp.ClientSession(await printed(process)) as http,
            http.ws_connect("/ws/chat") as chat,
            http.post("/v1/chat/completions", json=body) as stream,
        ):
            await stream.content.readline()
            process.send_signal(number)
            assert (await stream.text()).split("\n\n")[-2].startswith('data: {"error"')
            assert (await chat.receive()).data == aiohttp.WSCloseCode.GOING_AWAY
        assert (await process.wait(), await process.stderr.read()) == (0, b"")


async def test_health_is_503_while_loading_and_a_signal_still_ends_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.setblocking(False)
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        async with serve("-hf", "some/model", "--cache-dir", tmp_path, **hub) as process:
            port = await printed(process, r"(?<=port )\d+")
            waiting, _ = await asyncio.get_running_loop().sock_accept(silent_hub)
            with waiting:
                async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
                    assert (await get(http, "/health"))["error"]["code"] == 503
                process.terminate()
                assert (await process.wait(), await process.stderr.read()) == (0, b"")


@pytest.fixture
async def smollm_url(smollm):
    async with serve(smollm, "--device", ",".join(DEVICES), "--temp", 0) as process:
        yield await printed(process)


@pytest.mark.slow
async def test_a_real_model_answers_over_rest_and_the_socket(smollm_url):
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 40}
    async with aiohttp.ClientSession(smollm_url) as http, http.ws_connect("/ws/chat") as chat:
        async with http.post("/v1/chat/completions", json=body) as response:
            answer = (await response.json())["choices"][0]["message"]["content"]
        assert "Paris" in answer
        assert (await say(chat, "/resize 7"))[1]["type"] == "notice"
        assert (await say(chat, QUESTION, max_tokens=40))[0] == answer


@pytest.mark.slow
@pytest.mark.browser
async def test_a_real_model_answers_on_the_page(smollm_url):
    async with open_page() as page:
        await page.goto(smollm_url)
        await ask_page(page, QUESTION)
        await expect(page.locator(".assistant")).to_contain_text("Paris")
        await expect(page.locator(".layer")).to_have_count(30)
