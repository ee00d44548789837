"""Text to tokens and back, as a GGUF file describes it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..files.gguf_file import GGUFFile
from .bpe import build_bpe
from .controls import control_pattern
from .splits import SPACE
from .vocabulary import BYTE, NORMAL, UNUSED, USER_DEFINED, Vocabulary
from .windows import WINDOW, encode_in_windows

__all__ = ["Tokenizer"]

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + index): bytes([byte])
    for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """A model's tokenizer. Any number of threads may share one."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._vocabulary = vocabulary = Vocabulary(metadata)
        self._bpe = build_bpe(vocabulary)
        self._controls = {vocabulary.tokens[id]: id for id in vocabulary.control_ids}
        self._control_pattern = control_pattern(self._controls)
        self._forbidden = vocabulary.control_ids - {vocabulary.unknown_id}
        self._pieces: dict[int, bytes] = {}  # filled as tokens come up, which keeps loading quick
        self.bos_id: int | None = vocabulary.bos_id
        self.eos_id: int | None = vocabulary.eos_id
        self.stop_ids: frozenset[int] = vocabulary.stop_ids
        self.suppressed_ids: frozenset[int] = vocabulary.suppressed_ids  # never to be sampled

    @classmethod
    def from_gguf(cls, path: str | Path) -> Tokenizer:
        """Read the tokenizer from a model's header; the weights are not touched."""
        with GGUFFile.open(path) as file:
            return cls(file.metadata)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, *, bos: bool = False, special: bool = False) -> list[int]:
        """The tokens of `text`.

        `bos` puts BOS first, if the model wants one and it is not there already. `special` reads
        control tokens such as <|im_end|> as tokens; without it they are text like any other.
        """
        return self._encode_parts(self._control_pattern.split(text) if special else [text], bos)

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of `ids`, with control tokens only if `special`. Broken UTF-8 becomes U+FFFD."""
        data = b"".join([self.piece(id, special) for id in ids])
        if self._vocabulary.adds_space or self._vocabulary.adds_first_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def piece(self, id: int, special: bool = False) -> bytes:
        """One token's bytes, which may be part of a character. An id out of range has none."""
        if not special and id in self._vocabulary.hidden_ids:
            return b""
        piece = self._pieces.get(id)
        if piece is None:
            if not 0 <= id < len(self):
                return b""
            piece = self._pieces[id] = self._spell(id)
        return piece

    def _spell(self, id: int) -> bytes:
        token, kind = self._vocabulary.tokens[id], self._vocabulary.types[id]
        if id in self._vocabulary.control_ids:
            return token.encode()
        if kind == UNUSED:
            return b""
        if kind == BYTE and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._vocabulary.split.alphabet != "bytes":
            return token.replace(SPACE, " ").encode()
        if kind == NORMAL:
            return b"".join([_BYTES.get(character) or character.encode() for character in token])
        return token.encode()

    def _encode_parts(self, parts: Sequence[str], bos: bool) -> list[int]:
        """Encode plain texts that alternate with control tokens, as `re.split` gives them."""
        ids: list[int] = []
        for run in self._encode_runs(parts, bos):
            ids += map(self._shared_ints.__getitem__, run) if len(ids) > WINDOW else run
        return ids

    def _encode_runs(self, parts: Sequence[str], bos: bool) -> Iterator[list[int]]:
        """The same tokens, a bounded run at a time."""
        vocabulary = self._vocabulary
        bos_id = self.bos_id if bos and vocabulary.adds_bos else None
        for index, part in enumerate(parts):
            is_first = index == 0 and part
            if (
                is_first
                and vocabulary.adds_first_space
                and not part.startswith(self._take_no_space)
            ):
                part = SPACE + part
            if index % 2:
                runs: Iterable[list[int]] = [[self._controls[part]]]
            else:
                runs = encode_in_windows(self._encode_plain, well_formed(part))
            for run in filter(None, runs):
                yield run if bos_id is None or run[0] == bos_id else [bos_id, *run]
                bos_id = None
        if bos_id is not None:
            yield [bos_id]

    def _encode_plain(self, text: str) -> list[int]:
        if not text:
            return []
        (encoding,) = self._bpe.encode_batch_fast([text])  # a batch frees the GIL
        return self._without_controls(encoding.ids)

    @cached_property
    def _shared_ints(self) -> list[int]:
        """A long list of these takes a fifth of the memory of one with an object for each token."""
        return list(range(len(self)))

    @cached_property
    def _take_no_space(self) -> tuple[str, ...]:
        """What a text may start with and get no space before it."""
        pairs = zip(self._vocabulary.tokens, self._vocabulary.types, strict=True)
        return " ", SPACE, *(token for token, kind in pairs if kind == USER_DEFINED)

    def _without_controls(self, ids: list[int]) -> list[int]:
        """Where merges happened to build a control token from text, spell it out again."""
        if self._forbidden.isdisjoint(ids):
            return ids
        spelled = []
        for id in ids:
            if id in self._forbidden:
                for character in self._vocabulary.tokens[id]:
                    spelled += [token.id for token in self._bpe.model.tokenize(character)]
            else:
                spelled.append(id)
        return spelled


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot: it becomes U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
