"""Checkpoints through our own `convert`, against transformers."""

import numpy as np
import pytest
import torch

from layershift.model_io.resolve import convert
from tests.logits import errors, logits_of
from tests.model_io.tiny import VARIANTS, save_checkpoint
from tests.models.fixtures import FLOAT32_LIMIT


@pytest.mark.parametrize("variant", VARIANTS)
async def test_tiny_checkpoints(variant, tmp_path, devices):
    model, path = save_checkpoint(tmp_path / variant, variant), tmp_path / "tiny.gguf"
    convert(str(tmp_path / variant), path, "f16")  # which holds these weights exactly
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=100).tolist()
    expected = model(torch.tensor([tokens])).logits[0].numpy()
    for kernels in ("reference", "auto"):
        got = await logits_of(path, tokens, devices=devices, kernels=kernels, cache_type="f32")
        assert errors(got, expected).max() < FLOAT32_LIMIT
