"""A model's files on a node: its own copy if that is identical, or else what the server sends."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.config import Settings, default_cache_dir
from ...core.errors import ModelError
from ...model_io.fingerprint import Stamp, content_hash, describe
from ...model_io.gguf_header import GGUFHeader
from ...model_io.gguf_reader import GGUFFile, Part


@dataclass(frozen=True)
class ModelFileInfo:
    """What a node is told about one of the server's files."""

    path: Path
    home: Path  # the server's
    description: bytes
    content_hash: str
    sizes: list[int]  # of each part
    headers: list[GGUFHeader]  # without the vocabulary, which is large and of no use to a shard

    @classmethod
    def of(cls, file: GGUFFile) -> ModelFileInfo:
        """Describe and hash a file on the server, which blocks."""
        headers = [replace(header, metadata=dict(_settings(header))) for header in file.headers]
        sizes = [part.size for part in file.parts]
        return cls(
            file.path.absolute(), Path.home(), describe(file), content_hash(file), sizes, headers
        )

    def open(self) -> GGUFFile:
        """Open the node's own copy, or else empty parts to receive into. It blocks."""
        for path in self._likely_paths():
            with suppress(ModelError, OSError), ExitStack() as if_different:
                file = if_different.enter_context(GGUFFile.open(path))
                file.hash_folder = Settings().hash_path
                if describe(file) == self.description and content_hash(file) == self.content_hash:
                    if_different.pop_all()
                    return file
        return GGUFFile([ReceivedPart(self.path, size) for size in self.sizes], self.headers)

    def _likely_paths(self) -> Iterator[Path]:
        yield self.path
        if self.path.is_relative_to(self.home):  # where downloads and conversions are
            yield Path.home() / self.path.relative_to(self.home)
        yield Path(self.path.name)  # in the folder where Ray was started


class ReceivedPart(Part):
    """A sparse file with only what has arrived. It is unlinked, so it goes with the process."""

    def __init__(self, original: Path, size: int) -> None:
        self._folder = default_cache_dir()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder) as empty:
                empty.truncate(size)
                self._size, self._writer = size, os.dup(empty.fileno())
                super().__init__(Path(empty.name))
        except OSError as error:
            raise self._unwritable(error) from None
        self.path = original

    def write(self, offset: int, data: bytes) -> None:
        try:
            while data:
                count = os.pwrite(self._writer, data, offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        os.close(self._writer)
        super().close()

    def stamp(self) -> Stamp:
        return Stamp(0, self._size, 0, 0)  # it fills up, but what has been read never changes

    def _unwritable(self, error: OSError) -> ModelError:
        return ModelError(
            f"Its layers cannot be kept in {self._folder}: {error.strerror}. Make room there, "
            "or set XDG_CACHE_HOME for `ray start`."
        )


def _settings(header: GGUFHeader) -> Iterator[tuple[str, object]]:
    for key, value in header.metadata.items():
        if not (key.startswith("tokenizer.") and isinstance(value, list)):
            yield key, value
