"""First launches compile and load kernels, which takes seconds. These make them, as chores."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...core.request import Sampling
from ...core.state import NO_PAGE, Capacity
from ...core.step import Pick, Span, Step
from ...decoding.device_sampler import start_choosing
from ...kernels.batch import make_batch
from ...kernels.cuda import launch, table
from ...kernels.cuda.operands import DeviceStack
from ...kernels.cuda.weights import bind_stack
from ...kernels.graph import Stage, states_of
from ...kernels.parameters import Parameter, Stack
from ...kernels.values import Op
from . import driver, faults, memory
from .recording import Recording, StoredStack, enqueue_segment
from .staging import Staging

log = logging.getLogger("layershift")

_PICKS = (  # one for each way of sampling
    Pick(Sampling(), logprobs=1, recent=[0], offsets={0: 1.0}),
    Pick(Sampling(temperature=0)),
    Pick(Sampling(top_k=0)),
)


def triton_works(stream: driver.Stream) -> bool:
    """It may be missing, or lack a C compiler, or not know this card."""
    staging, numbers = Staging(stream.device), np.arange(64, dtype=np.float32)[None]
    x = staging.upload(numbers) + 0  # if torch itself cannot run here, that is no fault of Triton's
    batch = make_batch(Step((Span(0, slot=0, start=0, tokens=[0], tables=()),)))
    try:
        with faults.translated(stream.gpu):
            add = table.kernel_for(Op("add", {}, 64, per_output=False))
            total = add(staging.upload_batch(batch), x=x, y=x)
            assert total is not None
            found = staging.download(total)
            stream.mark().synchronize()
        if np.array_equal(found, 2 * numbers):
            return True
        problem = "a trial kernel gave wrong numbers"
    except Exception as error:
        problem = faults.first_line(error)
    log.warning(
        "Triton does not work on cuda:%d (%s), so torch computes there, far more slowly. "
        "Triton needs a C compiler and Python's headers.",
        stream.gpu,
        problem,
    )
    return False


def warm_up(
    stream: driver.Stream,
    stage: Stage,
    capacity: Capacity,
    weights: Mapping[Parameter, Any],
    tuned: bool,
) -> None:
    """Run the stage on state of its own, since the real one may be serving."""
    staging = Staging(stream.device)
    with stream.current():
        states = {
            state: memory.allocate(stream, 1, state.unit_bytes(capacity.cache_type))
            for state in {state for op in stage.ops for state in states_of(op)}
        }
        waves: dict[Parameter, DeviceStack] = {
            stack: _empty_wave(stack, stream.device, tuned)
            for stack, operand in weights.items()
            if isinstance(stack, Stack) and isinstance(operand, StoredStack)
        }
        recording = Recording(stage, capacity, {**weights, **waves}, states, tuned)
        try:
            counts = launch.WARM_UP_TOKENS if tuned else (1,)
            for tokens in {min(count, capacity.step_tokens) for count in counts}:
                _run(recording, tokens, staging, stream.device)
        finally:
            stream.mark().synchronize()


def _empty_wave(stack: Stack, device: torch.device, tuned: bool) -> DeviceStack:
    """It launches what any wave does, and leaves the store and the cache alone."""
    return bind_stack(stack, {}, torch.zeros(stack.count, dtype=torch.int64, device=device), tuned)


def _run(recording: Recording, tokens: int, staging: Staging, device: torch.device) -> None:
    tables = tuple([NO_PAGE] * pool.pages(tokens) for pool in recording.capacity.pools)
    picks = _PICKS[:1] * min(tokens, recording.capacity.step_outputs)
    span = Span(0, slot=0, start=0, tokens=[0] * tokens, tables=tables, picks=picks)
    batch, width = recording.batch(Step((span,))), recording.input_width
    carry = torch.zeros((tokens, width), dtype=torch.float32, device=device) if width else None
    result = enqueue_segment(recording.slices(staging.upload_batch(batch), carry))
    assert isinstance(result, torch.Tensor)
    if recording.stage.has_head:
        for pick in _PICKS:
            start_choosing(result[:1], [pick], staging)
