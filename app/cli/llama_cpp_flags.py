"""Command lines that were written for llama.cpp."""

from collections.abc import Mapping
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

ON = ("on", "true", "1")
ON_OFF = (*ON, "off", "false", "0", "auto")

# Flags that change nothing here, with the values that may follow each.
IGNORED: dict[str, tuple[str, ...]] = {
    "--jinja": (),
    "--metrics": (),
    "--no-mmap": (),
    "--no-warmup": (),
    "-cb": (),
    "--cont-batching": (),
    "-kvu": (),
    "--kv-unified": (),
    "-fa": ON_OFF,
    "--flash-attn": ON_OFF,
    "-sm": ("layer",),
    "--split-mode": ("layer",),
}


class UsageError(typer.TyperException):
    exit_code = 2


def drop_ignored(words: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`words` without the flags that change nothing. `takes_value` has the real flags."""
    kept, rest = [], list(words)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if name in IGNORED:
            choices = IGNORED[name]
            optional = choices is ON_OFF  # older llama.cpp takes a bare -fa
            if choices and rest and not equals and (rest[0].lower() in choices or not optional):
                value = rest.pop(0)
            if value and value.lower() not in choices:
                allowed = ", ".join(choices) or "no value"
                raise UsageError(f"{name} takes {allowed} here, not {value!r}.")
        elif name not in takes_value and name[:1] == "-" and name[1:].isalpha():
            # The parser would take -tb for `-t b`, and complain about the wrong flag.
            raise UsageError(f"No such option: {name}")
        else:
            kept.append(word)
            if takes_value.get(word) and rest:
                kept.append(rest.pop(0))
    return kept + rest


class LlamaCppCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        takes_value = {name: not option.is_flag for option in options for name in option.opts}
        return super().parse_args(ctx, drop_ignored(args, takes_value))
