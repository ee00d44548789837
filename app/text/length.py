"""Refusing a prompt that is far too long, for the price of tokenizing its start."""

from ..core.errors import ContextOverflowError
from .tokenizer import Tokenizer

_PIECE = 1 << 15  # characters
_SUSPECT = 8  # characters for each token of the context; prose has about 4


def refuse_far_too_long(tokenizer: Tokenizer, text: str, context: int) -> None:
    """Cutting a text changes its count a little, so a near miss is left to the exact check."""
    if len(text) <= max(2 * _PIECE, _SUSPECT * context):
        return
    count = 0
    for end in range(_PIECE, len(text), _PIECE):
        count += len(tokenizer.encode(text[end - _PIECE : end], special=True))
        if count > 2 * context:
            raise ContextOverflowError(count * len(text) // end, context, is_estimate=True)
