"""Copies installed outside the checkout, as users get them."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import aiohttp
import pytest

from tests.cli import harness
from tests.web.harness import DEVICES, ask_page, open_page, say

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
QUESTION = "What is the capital of France?"


def install(folder, what, **variables):
    """Into a new environment. It borrows the dependencies, but cannot see the checkout."""
    venv.create(folder / "venv", with_pip=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    command = [folder / "venv/bin/pip", "install", "-q", "--no-deps", "--ignore-installed", what]
    subprocess.run(command, env=os.environ | variables, check=True, cwd=folder)
    return [folder / "venv/bin/layershift"]


def wheel(folder):
    """Built from the source distribution, which must therefore be complete too."""
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "build", "-o", folder, folder / "clone"], check=True)
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.browser
async def test_an_installed_copy_answers_everywhere(tmp_path, smollm, monkeypatch):
    monkeypatch.setattr(harness, "COMMAND", install(tmp_path, wheel(tmp_path)))
    monkeypatch.chdir(tmp_path)
    async with harness.serve(smollm, "--device", ",".join(DEVICES), "--temp", 0) as process:
        url = await harness.printed(process)
        async with aiohttp.ClientSession(url) as http, http.ws_connect("/ws/chat") as chat:
            assert (await (await http.get("/props")).json())["fallbacks"] == []
            body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 12}
            assert "Paris" in await (await http.post("/v1/chat/completions", json=body)).text()
            assert "Paris" in (await say(chat, QUESTION, max_tokens=12))[0]
        async with open_page() as page:
            await page.goto(url)
            await ask_page(page, QUESTION)
            await page.locator(".assistant", has_text="Paris").wait_for()


async def test_without_a_compiler_it_installs_serves_and_says_what_is_slower(tmp_path, monkeypatch):
    command = install(tmp_path, f"git+{ROOT.as_uri()}", CC="no-such-compiler")
    monkeypatch.setattr(harness, "COMMAND", command)
    monkeypatch.chdir(tmp_path)
    async with harness.serve(harness.MODEL) as process:
        async with aiohttp.ClientSession(await harness.printed(process)) as http:
            reply = await http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2})
            assert reply.status == 200
        process.terminate()
        assert b"Install a C compiler" in b"".join(await process.communicate())
