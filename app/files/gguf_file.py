"""An open GGUF model, in one file or several."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from ..core.errors import ModelError
from ..core.weights import Weight
from .foreign import describe_companion
from .header import Header
from .part import Part
from .reference import expand
from .split import part_names


class GGUFFile:
    """Metadata and weights from the headers; tensor bytes are read only when asked for."""

    def __init__(self, parts: list[Part], headers: list[Header]) -> None:
        self.parts, self.headers = parts, headers
        self.path = parts[0].path
        self.has_weights = True  # False for the preview of a model that is not downloaded
        self.hash_folder: Path | None = None  # where the hashes of its parts are remembered
        self.metadata: Mapping[str, Any] = headers[0].metadata
        self.weights = _join_weights(parts, headers)
        if companion := describe_companion(self.metadata):
            raise ModelError(f"{self.path} {companion}")
        architecture = self.metadata.get("general.architecture")
        if not isinstance(architecture, str):
            raise ModelError(f"{self.path} names no architecture. Pass the GGUF of a model.")
        self.architecture: str = architecture

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> GGUFFile:
        """Open a model by its file, or by any one part."""
        path = expand(path)
        with ExitStack() as on_failure:
            parts = []
            for name in part_names(path.name):
                sibling = path.parent / name
                if sibling != path and path.exists() and not sibling.exists():
                    raise ModelError(
                        f"{sibling} is missing: it is a part of this split model. "
                        "Put all parts in one folder."
                    )
                parts.append(on_failure.enter_context(closing(Part(sibling))))
            file = cls(parts, [part.header(index) for index, part in enumerate(parts)])
            on_failure.pop_all()
        return file

    def read_into(self, weight: Weight, out: memoryview) -> None:
        """Fill the start of `out` with the weight's bytes. Safe from any thread."""
        out = out.cast("B")
        if len(out) < weight.nbytes:
            raise ValueError(f"{weight.name} needs {weight.nbytes} bytes, not {len(out)}")
        self.parts[weight.part].read_into(weight.offset, out[: weight.nbytes])

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _join_weights(parts: list[Part], headers: list[Header]) -> dict[str, Weight]:
    """The weights of all parts, once it is clear that the parts belong together."""
    declared = headers[0].metadata.get("split.count") or 1
    if len(parts) == 1:
        if declared != 1:
            raise ModelError(
                f"{parts[0].path} is one of {declared!r:.20} parts of a split model. "
                "Give all parts their original names, such as model-00001-of-00003.gguf."
            )
        return headers[0].weights

    weights: dict[str, Weight] = {}
    total = headers[0].metadata.get("split.tensors.count")
    for index, (part, header) in enumerate(zip(parts, headers, strict=True)):
        claim = [header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if claim != [index, len(parts), total] or not weights.keys().isdisjoint(header.weights):
            raise ModelError(
                f"{part.path} is not part {index + 1} of {len(parts)} of this model. "
                "Download all parts again, from one place."
            )
        weights |= header.weights
    if len(weights) != total:
        raise ModelError(
            f"The parts of {parts[0].path} hold {len(weights)} tensors instead of {total!r:.20}. "
            "Download all parts again, from one place."
        )
    return weights
