"""What several kernels share: how they are compiled, and a few functions of a number."""

from __future__ import annotations

from functools import cache

import torch
import triton
import triton.language as tl

# Triton compiles a variant for each integer that is 1 or a multiple of 16, and for each pointer's
# alignment. Arguments of these names follow the batch, so they must not choose variants.
_FOLLOW_THE_BATCH = (
    *("tokens", "visits", "splits", "span_count", "table_width", "most_rows", "first_token"),
    *("ids", "positions", "spans", "starts", "slots", "table", "distant_table"),
)
kernel = triton.jit(do_not_specialize=_FOLLOW_THE_BATCH)

INF = tl.constexpr(float("inf"))


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """Triton uses none before Ampere, and large tiles then spill. `device` is the current one."""
    if triton.knobs.runtime.interpret:
        return True
    return bool(triton.runtime.driver.active.get_current_target().arch >= 80)


@triton.jit
def program(AXIS: tl.constexpr) -> tl.tensor:
    """In 64 bits, so that offsets made from it may pass 2 GiB."""
    return tl.program_id(AXIS).to(tl.int64)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0, tl.PropagateNan.ALL)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small  # the next line is log1p: it makes up for what this sum loses
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        y = x * sigmoid(x)
    elif NAME == "gelu":
        y = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "swiglu_oai":
        y = x * sigmoid(1.702 * x)
    elif NAME == "sigmoid":
        y = sigmoid(x)
    elif NAME == "softplus":
        y = softplus(x)
    else:
        tl.static_assert(NAME == "sqrt_softplus")
        y = tl.sqrt(softplus(x))
    return y


@triton.jit
def half_unit(largest: tl.tensor) -> tl.tensor:
    """A power of two that brings `largest` near the top of float16, and so loses the least."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 32)
    return ((exponent - 14) << 23).to(tl.float32, bitcast=True)
