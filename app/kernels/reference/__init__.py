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
