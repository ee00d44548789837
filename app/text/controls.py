"""Finding control tokens in text."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Sequence
from itertools import groupby
from os.path import commonprefix

_MAX_NESTING = 20
_HEADER_GAP = 4  # tokens between two control tokens of one header, such as a role and a newline


def control_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the tokens, in one group, so that `split` keeps them."""
    ordered = sorted(set(tokens) - {""})
    return re.compile(f"({_tree(ordered, _MAX_NESTING)})" if ordered else "((?!))")


def message_ends(ids: Sequence[int], controls: Container[int], stops: Container[int]) -> list[int]:
    """The positions just after each control token that follows a message's text."""
    ends, previous = [], -1
    for at in [at for at, id in enumerate(ids) if id in controls]:
        if at and (at - previous > _HEADER_GAP or ids[at] in stops):
            ends.append(at + 1)
        previous = at
    return ends


def _tree(tokens: list[str], depth: int) -> str:
    """Shares prefixes: a flat list would try thousands of reserved tokens at every "<"."""
    if len(tokens) == 1 or depth == 0:
        return "|".join(map(re.escape, reversed(tokens)))
    branches = []
    for _, group in groupby(tokens, key=lambda token: token[:1]):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071
        rest = _tree([token[len(shared) :] for token in alike], depth - 1)
        branches.append(re.escape(shared) + (f"(?:{rest})" if rest else ""))
    return "|".join(reversed(branches))  # the empty branch sorts first, and must be tried last
