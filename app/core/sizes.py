"""Byte counts, as people type and read them. All are binary."""

from __future__ import annotations

import re


def show_size(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 100 * 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def parse_size(typed: str) -> int | None:
    """From "20G", "20 GB", "1.5GiB", "512m" or plain bytes."""
    match = re.fullmatch(
        r"\s*([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])i?)?b?\s*", typed.lower()
    )
    return match and int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
