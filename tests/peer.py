"""llama.cpp's answer for a model file."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import Request, urlopen

import pytest

from layershift import Engine


@contextmanager
def llama_server(programs, path, *more_flags):
    """Yields a function that posts JSON to a server of this model."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def post(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        with urlopen(request, timeout=120) as reply:
            return json.load(reply)

    flags = f"--port {port} -c 256 -np 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup".split()
    with subprocess.Popen([programs / "llama-server", "-m", path, *flags, *more_flags]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("tokenize", content="")
                    break
                time.sleep(0.1)
            assert server.poll() is None, "llama.cpp did not open the file"
            yield post
        finally:
            server.kill()


async def assert_agrees_with_llama_cpp(
    programs, path, tokens, flags="", tolerance=2e-3, **settings
):
    """On the logprobs of the ten likeliest next tokens. `flags` and `settings` say the same."""
    settings = {"devices": "cpu", "cache_type": "f32", "context": 256} | settings
    async with Engine.open(path, **settings) as engine:
        chunks = engine.complete(tokens, max_tokens=1, logprobs=100)
        (ours,) = [dict(token.top) async for chunk in chunks for token in chunk.tokens]
    with llama_server(programs, path, *flags.split()) as post:
        reply = post("completion", prompt=tokens, n_predict=1, n_probs=10, grammar='root ::= "a"')
    likeliest = reply["completion_probabilities"][0]["top_logprobs"]
    theirs = {top["id"]: top["logprob"] for top in likeliest}
    assert len(theirs) == 10
    assert {id: ours.get(id) for id in theirs} == pytest.approx(theirs, abs=tolerance)
