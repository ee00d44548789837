"""Which operations have a Triton kernel. Only asking for one imports Triton."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from torch import Tensor

from .. import reference
from ..values import Op
from . import plain_experts

_OPERATIONS = {
    "attention": ("attention",),
    "compress": ("append", "compress"),
    "embed": ("embed",),
    "experts": ("experts",),
    "hyper": ("collapse", "expand"),
    "matmul": ("matmul",),
    "recurrent": ("convolve", "delta_rule", "keep", "recall"),
    "rope": ("angles", "rope", "store"),
    "route": ("route",),
    "rowwise": ("add", "columns", "concat", "gate", "norm", "outputs", "scale", "softcap"),
    "sparse": ("select", "sparse_attention"),
}
_MODULES = {name: module for module, names in _OPERATIONS.items() for name in names}
_MAX_HEAD_SIZE = 512  # a program keeps whole heads in registers


def covers(op: Op) -> bool:
    """Whether a Triton kernel runs this operation."""
    return not op.function and op.name in _MODULES and _head_size(op) <= _MAX_HEAD_SIZE


def kernel_for(op: Op) -> Callable[..., Tensor | None]:
    """The tuned kernel, or the reference if there is none. They take the same operands."""
    if not covers(op):
        return torch_kernel_for(op)
    module = import_module(f".{_MODULES[op.name]}", __package__)
    return getattr(module, op.name)  # type: ignore[no-any-return]


def torch_kernel_for(op: Op) -> Callable[..., Tensor | None]:
    is_experts = op.name == "experts" and not op.function
    return plain_experts.experts if is_experts else reference.kernel_for(op)


def _head_size(op: Op) -> int:
    given = op.arguments
    if op.name in ("select", "sparse_attention"):
        return int((given.get("history") or given["recent"]).op.arguments["x"].width)
    return int(given["size"] if op.name == "attention" else given.get("key_size", 0))
