"""Recognises how a byte-level tokenizer cuts text into words, and gives llama.cpp's name for it.

A GGUF holds only that name. Going by structure recognises every fine-tune of a known family.
"""

from pathlib import Path
from typing import Any

from ..core.errors import ModelError

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join(
    [_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]
)
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        DIGIT,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)

# By the splits in order, and whether a word that is itself a token skips the merges.
NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((GPT2,), False): "gpt-2",
    ((DIGIT, GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "dbrx",
    ((QWEN2,), False): "qwen2",
    ((TEKKEN,), True): "tekken",
}


def stages(section: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A section of tokenizer.json as a flat list, its sequences unwrapped."""
    if not section:
        return []
    if section["type"] != "Sequence":
        return [section]
    inner = section.get("pretokenizers") or section.get("normalizers") or section.get("processors")
    return [stage for child in inner or [] for stage in stages(child)]


def recognise(tokenizer: dict[str, Any], path: Path) -> str:
    # Qwen's tokenizer asks for NFC, which changes nothing in text as people type it.
    normalizers = [stage["type"] for stage in stages(tokenizer.get("normalizer"))]
    steps = [name for name in normalizers if name != "NFC"]
    cutters = stages(tokenizer.get("pre_tokenizer"))
    steps += [step for stage in cutters for step in _splits(stage)]
    name = NAMES.get((tuple(steps), bool(tokenizer["model"].get("ignore_merges"))))
    if name is None or not any(stage["type"] == "ByteLevel" for stage in cutters):
        kinds = " + ".join(normalizers + [stage["type"] for stage in cutters]) or "none"
        raise ModelError(
            f"{path} has an unknown pre-tokenizer, {kinds}: {steps!r:.160} "
            f"(supported: {', '.join(NAMES.values())}). Use a ready-made GGUF of this model."
        )
    return name


def _splits(stage: dict[str, Any]) -> list[str]:
    """The patterns that a stage cuts by. Any other stage gives its name, which matches nothing."""
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if stage.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} | {
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:
            return [pattern]
    return [stage["type"]]
