"""Where a request's sampling comes from when it names none."""

import aiohttp
import pytest

from layershift import Engine
from layershift.core.request import Sampling
from layershift.sampling.sampler import default_sampling
from tests.cli.harness import printed, serve
from tests.models.edits import ModelCopy
from tests.support import reply_ids


@pytest.fixture
def model(tmp_path):
    draft = ModelCopy.of("llama")
    keys = {"temp": 0.6, "top_k": 1, "top_p": 0.9, "penalty_repeat": 1.05, "penalty_last_n": 9}
    draft.other_keys |= {f"general.sampling.{key}": value for key, value in keys.items()}
    return draft.write(tmp_path / "model.gguf")


async def test_the_file_gives_the_defaults_and_a_request_overrides_them(model):
    async with Engine.open(model) as engine:
        replies = [await reply_ids(engine, [5, 6], seed=seed) for seed in (1, 2)]
        assert replies[0] == replies[1] != await reply_ids(engine, [5, 6], top_k=40)


async def test_a_flag_wins_even_with_the_usual_value(model):
    async with serve(model, "--temp", "0.8", LAYERSHIFT_TOP_P="0.5") as server:
        url = await printed(server)
        async with aiohttp.request("GET", f"{url}/props") as response:
            params = (await response.json())["default_generation_settings"]["params"]
    names = "temperature", "top_p", "top_k", "min_p", "repeat_penalty", "repeat_last_n"
    assert [params[name] for name in names] == [0.8, 0.5, 1, 0.05, 1.05, 9]


def test_what_cannot_be_followed_is_named(caplog):
    keys = {"top_p": 7.0, "mirostat": 2, "xtc_probability": 0.0, "min_p": 0.0}
    found = default_sampling({f"general.sampling.{key}": v for key, v in keys.items()}, {})
    assert found == Sampling(min_p=0)
    assert "general.sampling.top_p is ignored" in caplog.text
    assert "general.sampling.mirostat is ignored" in caplog.text
    assert "xtc" not in caplog.text
