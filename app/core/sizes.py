"""Byte counts, as people type and read them. All are binary."""

from __future__ import annotations

import re

from .errors import SettingError

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])i?)?(b?)")
_LEAST_WITHOUT_UNIT = 100_000  # whoever types a smaller number means MiB or GiB


def show_size(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 100 * 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def parse_size(flag: str, typed: object) -> int:
    """From "20G", "20 GB", "1.5GiB", "512m", "0" or a count of bytes."""
    text = f"{typed}B" if type(typed) is int else str(typed).strip()
    refuse_commas(flag, text)
    if not (match := _SIZE.fullmatch(text.lower())):
        raise SettingError(f"{flag} takes a size such as 2G, or 0 for none; got {typed!r:.60}.")
    number, prefix, bytes_sign = match.groups()
    if not (prefix or bytes_sign) and 0 < float(number) < _LEAST_WITHOUT_UNIT:
        raise SettingError(f"{flag} {number} has no unit. Add one, as in 8G or 512M.")
    return int(float(number) * 1024 ** " kmgt".index(prefix or " "))


def refuse_commas(flag: str, typed: str) -> None:
    """A comma between digits may mark decimals, thousands or the next item of a list."""
    if re.search(r"[0-9],[0-9][0-9.]*\s*[a-z]{0,3}\s*(?:[,;]|$)", typed.lower()):
        raise SettingError(
            f"{flag} cannot tell what the comma in {typed!r:.60} means. Write 1.5G or 8192M."
        )
