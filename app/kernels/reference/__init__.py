"""Every operation in plain float32 torch: its definition, and the fallback for tuned kernels.

A function takes the batch, then the operation's arguments by name. Values are [token, width].
"""

from collections.abc import Callable

from torch import Tensor

from ..values import Op
from . import attention, compressed, experts, hyper, recurrent, rowwise

_MODULES = (rowwise, attention, experts, recurrent, compressed, hyper)


def kernel_for(op: Op) -> Callable[..., Tensor | None]:
    return op.function or next(getattr(m, op.name) for m in _MODULES if op.name in m.__all__)


def needs_host(op: Op) -> bool:
    """Whether its kernel here reads tensors' values, which on a GPU means waiting for the card.

    Nothing is known of a model's own function, so it is taken to.
    """
    return bool(op.function) or op.name in ("attention", "convolve", "delta_rule", "experts")


def gathers_history(op: Op) -> bool:
    """Whether it copies many rows for each token. Such a kernel takes any slice of a step."""
    return not op.function and op.name in ("compress", "select", "sparse_attention")
