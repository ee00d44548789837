"""Finding control tokens in text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix

_MAX_NESTING = 20


def control_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the tokens, in one group, so that `split` keeps them."""
    ordered = sorted(set(tokens) - {""})
    return re.compile(f"({_tree(ordered, _MAX_NESTING)})" if ordered else "((?!))")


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
