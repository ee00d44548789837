"""Makes Triton's interpreter as strict as a GPU. Unguarded, it reads anywhere and finds zeros."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from layershift.kernels.cuda.launch import launch_now

BUILDER = interpreter.interpreter_builder


def extent(tensor):
    """A tensor's address, its size, its row stride and its row width, all in bytes."""
    size = tensor.element_size()
    if tensor.dtype == torch.int64 and tensor.storage_offset():  # experts lie before their table
        tensor, size = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()), 1
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes, 1, 1
    (rows, width), stride = tensor.shape, tensor.stride(0)
    return tensor.data_ptr(), ((rows - 1) * stride + width) * size, stride * size, width * size


def as_booleans(mask, like):
    """The interpreter makes integers of a scalar condition when it broadcasts one."""
    return np.broadcast_to(mask.data.astype(bool), like.data.shape)


def check(pointers, mask, extents):
    size = pointers.get_element_ty().primitive_bitwidth // 8
    addresses = pointers.data[as_booleans(mask, pointers)].astype(np.int64)
    assert not (addresses % size).any(), "misaligned access"
    for start, nbytes, stride, width in extents:
        if len(addresses) and start <= addresses[0] < start + nbytes:
            offsets = addresses - start
            if ((offsets >= 0) & (offsets + size <= nbytes) & (offsets % stride < width)).all():
                return
    assert not len(addresses), "access out of bounds"


def check_hint(handle, name, values):
    """Check a `multiple_of` or `max_contiguous` hint, which the compiler trusts to widen loads."""
    (run,) = values
    runs = handle.data.reshape(-1, min(run, handle.data.size))
    if name == "tt.divisibility":
        assert not (runs[:, 0] % run).any(), "misaligned promise"
    else:
        assert (np.diff(runs) == 1).all(), "broken promise"


def guarded_launch(kernel, grid, *args, reachable=(), **meta):
    """Every access must be aligned, and within one argument or one of the tensors that are
    `reachable` by their addresses. Masked loads give junk by default."""
    assert grid[0] < 2**31 and all(count < 2**16 for count in grid[1:])
    given = tree_leaves((args, meta, list(reachable)))
    extents = [extent(x) for x in given if isinstance(x, torch.Tensor)]
    load, store = BUILDER.create_masked_load, BUILDER.create_masked_store
    patch_language, patched = interpreter._patch_lang, set()

    def checked_load(pointers, mask, other, *rest):
        check(pointers, mask, extents)
        loaded = load(pointers, mask, other, *rest)
        if other is None and not mask.data.all():
            junk = np.nan if loaded.data.dtype.kind == "f" else 0x5A
            loaded.data[~as_booleans(mask, loaded)] = junk
        return loaded

    def checked_store(pointers, value, mask, *rest):
        check(pointers, mask, extents)
        return store(pointers, value, mask, *rest)

    def patch_once(function):  # the interpreter would do so at every call, for most of its time
        if function.__module__ not in patched:
            patched.add(function.__module__)
            scope = patch_language(function)
            undo.callback(scope.restore)
            return scope
        return None

    with (
        ExitStack() as undo,
        patch.object(BUILDER, "create_masked_load", checked_load),
        patch.object(BUILDER, "create_masked_store", checked_store),
        patch.object(BUILDER, "options", replace(BUILDER.options, sanitize_overflow=False)),
        patch.object(interpreter.TensorHandle, "set_attr", check_hint),
        patch.object(interpreter, "_patch_lang", patch_once),
        np.errstate(all="ignore"),
    ):
        launch_now(kernel, grid, *args, **meta)
