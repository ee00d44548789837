"""How the parts of a split model are named: `model-00002-of-00003.gguf`."""

import re

_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """The names of all parts, in order, given any one's. An unsplit file is its only part."""
    match = _PART.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
