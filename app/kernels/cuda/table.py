"""Which operations have a Triton kernel. Only asking for one imports Triton."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from torch import Tensor

from .. import reference
from ..parameters import Matrix, Stack, weights_of
from ..values import Op
from . import plain_experts
from .formats import TUNED

_OPERATIONS = {
    "attention": ("attention",),
    "embed": ("embed",),
    "experts": ("experts",),
    "matmul": ("matmul",),
    "recurrent": ("convolve", "delta_rule", "keep", "recall"),
    "rope": ("angles", "rope", "store"),
    "route": ("route",),
    "rowwise": ("add", "columns", "concat", "gate", "norm", "outputs", "scale", "softcap"),
}
_MODULES = {name: module for module, names in _OPERATIONS.items() for name in names}
_MAX_HEAD_SIZE = 512  # a program keeps whole heads in registers


def gaps(op: Op) -> list[str]:
    """What keeps an operation from a tuned kernel: its name, or its tensor types."""
    if op.function or op.name not in _MODULES or _head_size(op) > _MAX_HEAD_SIZE:
        return [op.name]
    matrices = (leaf for leaf in op.leaves if isinstance(leaf, Matrix | Stack))
    types = {weight.type for matrix in matrices for weight in weights_of(matrix)}
    return sorted(types.difference(TUNED))


def kernel_for(op: Op) -> Callable[..., Tensor | None]:
    """The tuned kernel, or the reference where there is a gap. They take the same operands."""
    if gaps(op):
        return torch_kernel_for(op)
    module = import_module(f".{_MODULES[op.name]}", __package__)
    return getattr(module, op.name)  # type: ignore[no-any-return]


def torch_kernel_for(op: Op) -> Callable[..., Tensor | None]:
    is_experts = op.name == "experts" and not op.function
    return plain_experts.experts if is_experts else reference.kernel_for(op)


def _head_size(op: Op) -> int:
    return int(op.arguments["size"] if op.name == "attention" else op.arguments.get("key_size", 0))
