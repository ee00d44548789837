"""Writes a GGUF from a checkpoint, a few rows at a time."""

import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter, quantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..core.errors import ModelError
from ..core.progress import Progress
from .atomic import atomically
from .checkpoint import Checkpoint
from .recipe import Metadata, Tensor

CHUNK_VALUES = 1 << 20
F16_MAX = 65504.0
VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


def write_gguf(
    output: Path,
    architecture: str,
    metadata: Metadata,
    tensors: Sequence[Tensor],
    checkpoint: Checkpoint,
    wanted: Type,
    progress: Progress,
    with_weights: bool,
) -> None:
    """Unless `with_weights`, the file is sparse after its header."""
    writer = GGUFWriter(None, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, VALUE_TYPES[type(value)])
    done = total = 0
    for tensor in tensors:
        kind = _stored_type(tensor, wanted)
        size = _stored_bytes(tensor, kind)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
        total += size
    if not with_weights:
        write_in_chunks(writer, output, ())
        os.truncate(output, output.stat().st_size + total + len(tensors) * writer.data_alignment)
        return

    task = f"Converting {metadata['general.name']}"
    progress(task, done, total)

    def counted(tensor: Tensor) -> Iterator[bytes]:
        nonlocal done
        for chunk in _encoded_chunks(tensor, checkpoint, _stored_type(tensor, wanted)):
            yield chunk
            progress(task, done := done + len(chunk), total)

    with atomically(output) as draft:
        if (free := shutil.disk_usage(draft.parent).free) < total:
            raise ModelError(
                f"Cannot write {output}: the disk is full ({total >> 20:,} MiB needed, "
                f"{free >> 20:,} MiB free). Free space or use another disk."
            )
        write_in_chunks(writer, draft, map(counted, tensors))


def write_in_chunks(
    writer: GGUFWriter, path: Path, tensors: Iterable[Iterable[bytes | memoryview]]
) -> None:
    """The writer wants each tensor whole, and an embedding or a layer's experts is gigabytes."""
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        for chunks in tensors:
            writer.write_padding(file, file.tell())
            file.writelines(chunks)
        writer.write_padding(file, file.tell())


def _stored_type(tensor: Tensor, wanted: Type) -> Type:
    if tensor.exact or len(tensor.shape) == 1:
        return Type.F32
    block, _ = GGML_QUANT_SIZES[wanted]
    return Type.F16 if tensor.shape[-1] % block else wanted


def _stored_bytes(tensor: Tensor, kind: Type) -> int:
    block, block_bytes = GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // block * block_bytes


def _encoded_chunks(tensor: Tensor, checkpoint: Checkpoint, kind: Type) -> Iterator[bytes]:
    limit = {Type.F16: F16_MAX, Type.Q8_0: F16_MAX * 127}.get(kind, math.inf)
    for values in _chunks(tensor, checkpoint):
        largest = float(np.abs(values).max())
        if not math.isfinite(largest):
            raise ModelError(
                f"{checkpoint.folder} has NaN or infinity in {tensor.name}. Download it again."
            )
        if largest > limit:
            raise ModelError(
                f"{checkpoint.folder} has values too large for {kind.name} in {tensor.name}. "
                "Convert it with --type bf16."
            )
        if tensor.rope_head:
            row = values.size // len(values)
            values = values.reshape(-1, 2, tensor.rope_head // 2, row).swapaxes(1, 2)
        yield quantize(values.reshape(-1, tensor.shape[-1]), kind).tobytes()


def _chunks(tensor: Tensor, checkpoint: Checkpoint) -> Iterator[NDArray[np.float32]]:
    for source in tensor.sources:
        if isinstance(source, np.ndarray):
            yield source
        elif len(source.shape) == 1:
            yield checkpoint.read(source)
        else:
            head = tensor.rope_head or 1  # a chunk holds whole heads
            step = max(1, CHUNK_VALUES // source.columns // head) * head
            for start in range(0, source.rows, step):
                yield checkpoint.read(source.cut(start, min(step, source.rows - start)))
