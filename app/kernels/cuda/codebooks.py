"""The codebooks of the IQ types, in a GPU's memory."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...core.tensor_types import CODEBOOK_TYPES
from ..dequantize import codebook


@cache
def codebook_on(device: torch.device, type: str) -> Tensor | None:
    """The type's codebook as [entry, column] bytes, or None if the type has none.

    IQ1's values of -1, 0 and 1 are raised by one. The first call uploads and waits, so the warm-up
    makes it, before any step or graph capture.
    """
    if type not in CODEBOOK_TYPES:
        return None
    values = codebook(type) + type.startswith("IQ1")
    return torch.from_numpy(values.astype(np.uint8)).to(device)
