"""Command lines written for llama.cpp: the flags that are ignored, renamed or translated."""

import re
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

from ..core.config import (
    MAX_DRAFT,
    parse_draft,
)
from .values import ON_OFF, UsageError

# llama.cpp's flags that change nothing here, with the values that may follow each.
_IGNORED: dict[str, tuple[str, ...]] = {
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
    "--spec-draft-backend-sampling": (),
    "--no-spec-draft-backend-sampling": (),
}
# llama.cpp's flags that tune drafts, each with a value. Here measurements and placement decide.
_DRAFT_TUNING = re.compile(
    r"--(spec-)?draft-(n-min|p-min|p-split)|--draft-min|--spec-ngram-[a-z0-9-]+"
    r"|--spec-draft-(ngl|type-[kv]|sampling|device|threads(-batch)?)|-ngld|-ct[kv]d|-devd|-tb?d"
    r"|--((n-)?gpu-layers|cache-type-[kv]|device|threads(-batch)?)-draft"
)
# llama.cpp's other names for our flags, which would crowd `--help`.
_ALIASES = {
    **dict.fromkeys(("--spec-draft-model", "--spec-draft-hf", "--hf-repo-draft"), "--draft"),
    **dict.fromkeys(("-hfd", "-hfrd"), "--draft"),
    **dict.fromkeys(("--spec-draft-n-max", "--draft-n"), "--draft-max"),
    "--spec-default": "--spec-type=ngram-mod",
}
_NGRAM_TYPES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
_SPEC_TYPES = ("none", "draft-mtp", "draft-simple", "draft-dflash", *_NGRAM_TYPES)


class LlamaCppCommand(TyperCommand):
    """A command that also accepts command lines written for llama.cpp."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        takes_value = {name: not option.is_flag for option in options for name in option.opts}
        return super().parse_args(ctx, drop_ignored(args, takes_value))


def drop_ignored(words: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """Remove llama.cpp's flags that change nothing here. `takes_value` has our own flags."""
    kept, rest = [], list(words)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if name in _ALIASES and "--draft" in takes_value:
            word = _ALIASES[name] + equals + value
            if _ALIASES[name] == "--draft-max":  # llama.cpp has no limit, and it is only a cap
                typed = value if equals else "".join(rest[:1])
                if re.fullmatch("[0-9]{1,9}", typed) and int(typed) > MAX_DRAFT:
                    word, rest = f"--draft-max={MAX_DRAFT}", rest[not equals :]
            name = word.partition("=")[0]
        if _DRAFT_TUNING.fullmatch(name):
            if not (equals or (rest and rest.pop(0))):
                raise UsageError(f"{name} needs a value.")
        elif name in _IGNORED:
            choices = _IGNORED[name]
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


def draft_for_spec_types(types: list[str], draft: str | None) -> str | None:
    """Turn llama.cpp's `--spec-type` and a draft's name into the value of `--draft`."""
    given = {{"mtp": "draft-mtp"}.get(kind.lower(), kind.lower()) for kind in types}
    if unknown := sorted(given - set(_SPEC_TYPES)):
        raise UsageError(f"--spec-type takes {', '.join(_SPEC_TYPES)}; got {unknown[0]!r:.60}.")
    kind, name = parse_draft(draft)
    if not given:
        return draft
    if "draft-mtp" in given:
        wanted = "mtp"
    elif needy := sorted(given & {"draft-simple", "draft-dflash"}):
        if kind != "file":
            raise UsageError(f"--spec-type {needy[0]} needs a draft. Name one with -md.")
        return draft
    else:
        wanted = "off" if given == {"none"} else "ngram"
    if name:  # as in llama.cpp, a draft that is named is used
        return f"mtp:{name}" if wanted == "mtp" else draft
    if kind not in ("auto", wanted):
        raise UsageError(f"--draft {draft} and --spec-type disagree. Leave one out.")
    return wanted
