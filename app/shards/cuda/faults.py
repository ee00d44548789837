"""What an error from a card means: the request's bad luck, or the end of the process."""

from __future__ import annotations

import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

log = logging.getLogger("layershift")

_OUT_OF_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED")
# The driver's words for the errors after which every later call of the process fails too.
_STICKY = re.compile(
    r"illegal memory access|misaligned address|device-side assert|illegal instruction"
    r"|unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink)|hardware stack error"
    r"|invalid program counter|not supported on global/shared address space"
)


@contextmanager
def translated(gpu: int) -> Iterator[None]:
    """Around CUDA calls. Out-of-memory becomes MemoryError; a sticky error ends the process."""
    try:
        yield
    except RuntimeError as error:
        if _STICKY.search(str(error)):
            give_up(gpu, error)
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            traceback.clear_frames(error.__traceback__)  # their tensors are the memory we lack
            raise MemoryError(f"cuda:{gpu} is full") from error
        raise


def give_up(gpu: int, error: Exception) -> NoReturn:
    log.critical(
        "cuda:%d failed, and CUDA cannot recover within a process: %s. Start layershift again. "
        "If it recurs, look for Xid errors in dmesg, and try --kernels reference.",
        gpu,
        first_line(error),
    )
    os._exit(1)  # an orderly exit would call the dead card from every tensor's destructor


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
