"""Tensor types beyond the fixtures', written by llama-quantize."""

import subprocess

import pytest

from layershift import Engine
from tests.logits import errors, logits_of, run_alone
from tests.models.edits import Draft
from tests.models.fixtures import FLOAT32_LIMIT, Fixture

pytestmark = pytest.mark.slow

SOURCE = Fixture("llama256-BF16")


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0", "IQ3_S"])
async def test_a_type_without_a_tuned_kernel(kind, llama_cpp, tmp_path, devices, assert_same):
    path, tokens = tmp_path / "rare.gguf", SOURCE.tokens[:48]
    quantize = [llama_cpp / "llama-quantize", "--pure", SOURCE.path, path, kind, "1"]
    subprocess.run(quantize, check=True, capture_output=True)
    widened = Draft.of(path).write(tmp_path / "widened.gguf")
    expected = await logits_of(widened, tokens, kernels="reference", cache_type="f32")
    reference = await logits_of(path, tokens, kernels="reference", cache_type="f32")
    assert errors(reference, expected).max() < FLOAT32_LIMIT

    async with Engine.open(path, devices=devices[0], cache_type="f32") as engine:
        assert engine.properties()["fallbacks"] == [kind]
        whole = (await run_alone(engine, tokens)).logits
    assert errors(whole, expected).max() < FLOAT32_LIMIT
    for chunk in (1, 7):
        got = await logits_of(path, tokens, devices=devices, cache_type="f32", step_tokens=chunk)
        assert_same(got, whole)
