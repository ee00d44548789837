"""Reads the values of a GGUF header, believing no length until the file's size allows it."""

import struct
from collections.abc import Callable
from typing import Any

from gguf import GGUFValueType as Kind

from ..core.errors import ModelError

MAX_HEADER_BYTES = 256 << 20  # the largest vocabularies take about 20 MiB
MAX_ITEMS = 1 << 24  # in all arrays together: a Python object is far larger than its encoding
MAX_NESTING = 4

# From an offset and a count: those bytes, and any more that are at hand. Fewer only at the end.
Read = Callable[[int, int], bytes]

STRUCT_CODES: dict[int, str] = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}


class Cursor:
    def __init__(self, read: Read, file_size: int, name: str) -> None:
        self._read, self.file_size, self.name = read, file_size, name
        self._window = b""
        self._window_start = 0  # in the file
        self._at = 0  # in the window
        self._items = 0

    @property
    def position(self) -> int:
        return self._window_start + self._at

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.name} is damaged: {cause}. Download or convert it again.")

    def require(self, count: int) -> None:
        """Refuse a claim that `count` more bytes follow, unless they can."""
        if self.position + count > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        if self.position + count > self.file_size:
            raise ModelError(
                f"{self.name} is truncated: it ends inside its header, after "
                f"{self.file_size:,} bytes. Download it again."
            )

    def take(self, count: int) -> bytes:
        if self._at + count > len(self._window):
            self.require(count)
            self._window_start, self._at = self.position, 0
            self._window = self._read(self.position, count)
            if len(self._window) < count:
                raise self.damaged("it shrank while it was being read")
        self._at += count
        return self._window[self._at - count : self._at]

    def u32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def u64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def string(self) -> str:
        # A few published vocabularies hold broken UTF-8, in tokens that are never used.
        return self.take(self.u64()).decode("utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == Kind.STRING:
            return self.string()
        if kind == Kind.ARRAY:
            return self._array(depth + 1)
        return self._numbers(kind, 1)[0]

    def _array(self, depth: int) -> list[Any]:
        if depth > MAX_NESTING:
            raise self.damaged(f"its header nests arrays more than {MAX_NESTING} deep")
        kind, count = self.u32(), self.u64()
        self._items += count
        if self._items > MAX_ITEMS:
            raise self.damaged(f"its header claims more than {MAX_ITEMS:,} values")
        self.require(count)
        if kind == Kind.STRING:
            return self._strings(count)
        if kind == Kind.ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        return self._numbers(kind, count)

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in STRUCT_CODES:
            raise self.damaged(f"its header holds a value of unknown type {kind}")
        layout = struct.Struct(f"<{count}{STRUCT_CODES[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def _strings(self, count: int) -> list[str]:
        """`string` many times, inlined: a vocabulary and its merges are most of a header."""
        strings: list[str] = []
        length_at = struct.Struct("<Q").unpack_from
        window, at = self._window, self._at
        limit = len(window)
        for _ in range(count):
            start = at + 8
            if start <= limit and (end := start + length_at(window, at)[0]) <= limit:
                strings.append(window[start:end].decode("utf-8", "replace"))
                at = end
            else:
                self._at = at
                strings.append(self.string())
                window, at = self._window, self._at
                limit = len(window)
        self._at = at
        return strings
