"""How byte-level BPE cuts text into words, under each name that `tokenizer.ggml.pre` may give."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass

from ..core.errors import ModelError

log = logging.getLogger(__name__)

MAX_PORTION = 1_000_000
_AFTER_WORD = re.compile(r"(?<=\w) (?=\w)")


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # in Oniguruma's syntax; each cuts the pieces that the last one left
    whole_words: bool = False  # a word that is a token is taken without trying merges
    adds_bos: bool = False  # for files that do not say


# Spelled out, because a case-blind "s" would match the long s as well.
_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _by_letters(digits: str, letter: str = r"\p{L}") -> str:
    """GPT-4's rule: a word is a run of letters."""
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    """GPT-4o's rule: a capital starts a new word. As in llama.cpp, only ASCII has a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_EASTERN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # Letters that have a case, less the blocks that DeepSeek's own list leaves out.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab6f}\x{10570}-\x{105bf}\x{10d00}-\x{10dff}\x{16e40}-\x{1dfff}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3001}\x{3002}]+",
    r"(?<!\s)\s+\z",  # the look-behind keeps a long run of spaces linear
    _EASTERN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_FAMILIES = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum exaone4 trillion granite-docling": Split((_GPT2,)),
    "smollm refact starcoder command-r codeshell exaone minerva-7b": Split((_DIGIT, _GPT2)),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Split(
        (_by_letters(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Split((_by_letters(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan": Split((_by_letters(_DIGIT),)),
    "qwen35": Split((_by_letters(_DIGIT, letter=r"\p{L}\p{M}"),)),
    "laguna": Split((r"\n+", _by_letters(_DIGIT))),
    "gpt-4o llama4 kanana2 minimax-m2": Split((_by_case(_THREE_DIGITS, f"(?:{_SUFFIX})?"),)),
    "tekken pixtral": Split((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "deepseek-coder": Split(_DEEPSEEK_CODER),
    "deepseek-llm": Split(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense": Split(_DEEPSEEK_V3),
}
SPLITS = {name: split for names, split in _FAMILIES.items() for name in names.split()}


def find_split(name: object) -> Split:
    if name is None or name == "":
        log.warning(
            "The model names no pre-tokenizer (tokenizer.ggml.pre), so 'default' is used and "
            "replies may be worse. Convert or download the model again."
        )
        return SPLITS["default"]
    if not isinstance(name, str) or name not in SPLITS:
        raise ModelError(
            f"The pre-tokenizer {name!r:.60} is not supported. "
            f"Supported: {', '.join(sorted(SPLITS))}."
        )
    return SPLITS[name]


def portions(text: str) -> list[str]:
    """Huge texts in parts, cut after a word if one ends nearby.

    Oniguruma panics when a match backtracks ten million times, as in a run of that many spaces.
    """
    parts, start = [], 0
    while (limit := start + MAX_PORTION) < len(text):
        gap = _AFTER_WORD.search(text, limit - 1000, limit)
        end = gap.start() if gap else limit
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
