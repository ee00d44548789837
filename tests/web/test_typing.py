"""Paths, flags and files as people have them, all the way to a reply."""

import shutil

from tests.support import DATA
from tests.web.harness import CORES, GREEDY, HELLO, run_server
from tests.web.scripted import TEMPLATE


async def test_untidy_forms_serve_what_the_clean_ones_do(tmp_path, monkeypatch):
    async def served(**settings):
        async with run_server(**settings) as server:
            _, reply = await server.post("/v1/chat/completions", {"messages": HELLO, **GREEDY})
            return server.ends(), reply["choices"], reply["usage"]

    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(DATA / "llama.gguf", tmp_path / "my modèle.gguf")
    (tmp_path / "clean.jinja").write_text(TEMPLATE)
    (tmp_path / "é chat.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    untidy = {
        "model": "~/my modèle.gguf",
        "chat_template_file": "~/é chat.jinja",
        "devices": [f"CPU:{CORES[0]}", f"cpu{CORES[-1]}"],
    }
    clean = await served(chat_template_file=tmp_path / "clean.jinja", boundaries=[4, 6])
    assert await served(**untidy, boundaries="4, 6") == clean
    assert await served(**untidy, boundaries=None, tensor_split="2/1") == clean
