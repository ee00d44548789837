"""How much there is in a JSON text, found without building it.

The parser holds the GIL, so a thread would not help. Its time follows the number of values, and
that is bounded here first, a piece at a time.
"""

import asyncio

import numpy as np

from ..core.errors import RequestError

MAX_DEPTH = 128
MAX_VALUES = 1_100_000  # a prompt of 2**20 token ids fits
MAX_OBJECTS = 200_000  # strings, lists and objects, which cost far more than numbers

_PIECE = 1 << 16
_IRRELEVANT = bytes(set(range(256)) - set(b'"[]{},'))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


async def check_bulk(raw: bytes) -> None:
    if len(raw) <= _PIECE and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return
    depth = commas = quotes = containers = 0
    is_escaped = False  # the piece's first byte
    for start in range(0, len(raw), _PIECE):
        piece = raw[start + is_escaped : start + _PIECE].replace(b"\\\\", b"")
        is_escaped = piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").translate(None, _IRRELEVANT).split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += outside.count(b",")
        if steps := outside.translate(_AS_STEPS, b","):
            depths = depth + np.frombuffer(steps, np.int8).cumsum()
            if depths.max() > MAX_DEPTH:
                raise RequestError(f"Send a JSON object nested at most {MAX_DEPTH} levels deep.")
            depth, containers = int(depths[-1]), containers + steps.count(1)
        if commas >= MAX_VALUES or containers + quotes // 2 > MAX_OBJECTS:
            raise RequestError(
                f"The JSON holds over {MAX_VALUES:,} values, or over {MAX_OBJECTS:,} strings, "
                "lists and objects. Send less at once."
            )
        await asyncio.sleep(0)
