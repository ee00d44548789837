"""Published models against transformers. `pytest -s` shows the errors that docs/models.md gives."""

import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from layershift import Engine
from layershift.kernels import registry
from layershift.kernels.cpu import library
from layershift.model_io.gguf_reader import GGUFFile
from layershift.model_io.resolve import DEFAULT_MODEL, convert
from layershift.models.loader import trace_model
from tests.logits import errors, logits_of, run_alone, run_moving
from tests.models.fixtures import FLOAT32_LIMIT

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = (
    "The river rises in the hills north of the town and runs for sixty miles to the sea. In 1821 a "
    "canal joined it to the coal fields, and within ten years the quays were the busiest on that "
    "coast. Little of the trade is left, but the warehouses still stand."
)
TUNED_TYPES = (
    *("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K"),
    *("Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
)


@dataclass(frozen=True)
class Published:
    path: Path  # in BF16, as the checkpoint is
    tokens: list[int]
    logits: np.ndarray
    chat: list[int]  # QUESTION, as its template gives it


def published(repo, folder):
    convert(repo, path := folder / "bf16.gguf", "bf16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype="float32")
    tokens = tokenizer.encode(TEXT)
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    prompt = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    return Published(path, tokens, logits, tokenizer.encode(prompt))


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    model = published(DEFAULT_MODEL.repo, tmp_path_factory.mktemp("smol"))
    yield model
    model.path.unlink()


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    model = published(GRANITE, tmp_path_factory.mktemp("granite"))
    yield model
    model.path.unlink()


def measure(label, got, model):
    found = errors(got, model.logits)
    agreed = np.mean(got.argmax(1) == model.logits.argmax(1))
    print(f"\n{label}: {np.median(found):.1e} / {found.max():.1e}, same best token {agreed:.0%}")
    return found


async def assert_chats(engine, model):
    assert await engine.encode_chat(QUESTION) == model.chat
    chunks = [chunk async for chunk in engine.chat(QUESTION, temperature=0, max_tokens=100)]
    assert "Paris" in "".join(chunk.text for chunk in chunks)
    assert chunks[-1].finish_reason == "stop"
    assert engine.properties()["fallbacks"] == []


@pytest.mark.parametrize("name", ["smol", "granite"])
async def test_unrounded_weights(name, request, devices):
    model, settings = request.getfixturevalue(name), {"devices": devices, "cache_type": "f32"}
    got = await logits_of(model.path, model.tokens, kernels="reference", context=256, **settings)
    assert measure(f"{name} BF16, reference", got, model).max() < FLOAT32_LIMIT
    async with Engine.open(model.path, context=256, **settings) as engine:
        got = (await run_alone(engine, model.tokens)).logits
        assert np.median(measure(f"{name} BF16", got, model)) < FLOAT32_LIMIT
        await assert_chats(engine, model)


async def test_smollm_in_f16(smol, tmp_path, devices):
    convert(DEFAULT_MODEL.repo, path := tmp_path / "f16.gguf", "f16")
    got = await logits_of(path, smol.tokens, devices=devices, cache_type="f32")
    assert measure("smol F16", got, smol).max() < FLOAT32_LIMIT


async def test_the_default_model(smollm, smol, devices, assert_same):
    async with Engine.open(smollm, devices=devices[0]) as engine:
        await assert_chats(engine, smol)
        whole = await run_alone(engine, smol.tokens, 24)
    assert np.median(measure("smol Q8_0", whole.logits[: len(smol.tokens)], smol)) < 0.1
    async with Engine.open(smollm, devices=devices, step_tokens=13) as engine:
        moved = await run_moving(engine, smol.tokens, 24, [[10], [25], [0], [15]])
    assert_same(moved.logits, whole.logits)


@pytest.mark.parametrize("kind", TUNED_TYPES)
def test_granite_has_tuned_kernels_in(kind, granite):
    """From the header alone, with every matrix said to be of that type."""
    with GGUFFile.open(granite.path) as file:
        weights = {
            name: replace(weight, type=kind) if weight.type == "BF16" else weight
            for name, weight in file.weights.items()
        }
        graph = trace_model(SimpleNamespace(**vars(file) | {"weights": weights})).graph
    assert weights["blk.0.ffn_up_exps.weight"].type == kind
    assert all(registry.has_c_kernel(op, library.load()) for op in graph.ops)


@pytest.mark.parametrize(("kind", "limit"), [("Q8_0", 0.1), ("Q5_1", 0.2), ("MXFP4_MOE", 0.3)])
async def test_quantized_granite(kind, limit, granite, llama_cpp, tmp_path, devices):
    """The limits leave room for the rounding of the weights, which is most of the error."""
    path = tmp_path / "granite.gguf"
    quantize = [llama_cpp / "llama-quantize", granite.path, path, kind]
    subprocess.run(quantize, check=True, capture_output=True)
    async with Engine.open(path, devices=devices, context=256) as engine:
        await assert_chats(engine, granite)
        got = (await run_alone(engine, granite.tokens)).logits
    path.unlink()
    assert np.median(measure(f"granite {kind}", got, granite)) < limit
