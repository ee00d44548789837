"""Pre-tokenizers: how text is split into words before BPE, for each `tokenizer.ggml.pre`.

The patterns follow llama.cpp, even where it differs a little from the model's own tokenizer.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Literal

from ..core.errors import ModelError

log = logging.getLogger(__name__)

SPACE = "▁"  # how SentencePiece, and the vocabularies that come from it, write a space


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # in Oniguruma's syntax; each splits the previous one's pieces
    whole_words: bool = False  # a word that is a token is taken without trying merges
    adds_bos: bool = False  # the default, for files that do not say
    needs_bos: bool = False  # BOS is added whatever the file says
    # What tokens are made of: bytes, characters, or characters with SPACE for a space.
    alphabet: Literal["bytes", "text", "sentencepiece"] = "bytes"
    lowercases: bool = False
    replacements: tuple[tuple[str, str], ...] = ()  # regex substitutions, made before splitting


# Spelled out, because a case-insensitive "s" would match the long s as well.
_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
# A number in groups of three from its end. Only its first group looks ahead, which keeps it linear.
_FIRST_GROUP = r"\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))"
_LATER_GROUP = r"(?<=\p{N})\p{N}{3}"
_THOUSANDS = rf"{_LATER_GROUP}|\P{{N}}*+{_FIRST_GROUP}|\P{{N}}+"  # text stays with the first group
_KANA_AND_HAN = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"
_MARKED_WORD = rf"{_LEAD}[\p{{L}}\p{{M}}]+(?:{_SUFFIX})?"  # llama.cpp ignores case here


def _by_letters(digits: str, letter: str = r"\p{L}", spaces: str = _SPACES) -> str:
    """GPT-4's rule: a word is a run of letters."""
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{spaces}"


def _by_case(digits: str, suffix: str = "") -> str:
    """GPT-4o's rule: a capital starts a new word. As in llama.cpp, only ASCII has a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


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
_DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_DEEPSEEK_V3 = _either(_DEEPSEEK_WORD, _SYMBOLS + r"[\r\n]*", _SPACES)
_SPARK = _either(_DEEPSEEK_WORD, _SYMBOLS, r"[\r\n]|\s+(?!\S)|\s+")
_FLINT = _either(_MARKED_WORD, _SYMBOLS + r"[\r\n]*", _SPACES)
_AFMOE_SCRIPTS = (
    r"[\x{e40}-\x{eff}\x{1000}-\x{109f}\x{1100}-\x{11ff}\x{1780}-\x{17ff}\x{2f00}-\x{2fdf}"
    r"\x{3040}-\x{30ff}\x{3400}-\x{4dbf}\x{4e00}-\x{faff}\x{ff65}-\x{ff9f}]+"
)
_YOUTU_SCRIPTS = _either(
    r"[\x{ac00}-\x{d7a3}\x{3131}-\x{318e}]+",
    r"[\x{2014}\x{2018}\x{2019}\x{201c}\x{201d}\x{2026}\x{3001}-\x{303f}\x{fe30}-\x{fe4f}"
    r"\x{ff01}\x{ff0c}\x{ff1a}\x{ff1b}]+",
    r"[\x{3105}-\x{312f}]+",
    _KANA_AND_HAN,
)
_HAN = (
    r"\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}"
    r"\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
)
_KIMI_WORD = rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_SUFFIX})?"
_JAIS_SPACES = _either(r"\s*[\r\n]+", *(rf"\s{{{1 << n}}}(?!\S)" for n in range(9, -1, -1)), r"\s")
_BLOOM = r" ?[^(|)\s.,!?\x{60c}\x{6d4}\x{964}\x{2026}\x{3001}\x{3002}\x{ff0c}]+"
_CHAMELEON = (
    *(r"<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}"),
    *(_DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
)
# This splits wherever a multiple of three ASCII digits follows.
_SUPERBPE = r"(?<=[0-9])[0-9]{3}(?=[0-9])|[\s\S]+?(?=(?:[0-9]{3})++(?![0-9])|\z)"
_PHRASE = _LEAD + r"\p{L}(?:[\p{L}\p{M}]| \p{L})*+"
_JOINED_WORD = _LEAD + r"[\p{L}\p{M}\x{200c}\x{200d}]+"

_GPT4 = PreTokenizer((_by_letters(_THREE_DIGITS),))
_GPT4O = PreTokenizer((_by_case(_THREE_DIGITS, f"(?:{_SUFFIX})?"),))
_TEKKEN = PreTokenizer((_by_case(_DIGIT),), whole_words=True, adds_bos=True)
_BY_LINES = PreTokenizer((r"\n+",), alphabet="sentencepiece")


def _one(*alternatives: str) -> PreTokenizer:
    return PreTokenizer((_either(*alternatives),))


_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum exaone4 trillion granite-docling a.x-4.0 "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _one(
        _GPT2
    ),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "chameleon": PreTokenizer(_CHAMELEON, adds_bos=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": replace(
        _GPT4, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _GPT4,
    "glm4 glm5": replace(_GPT4, whole_words=True),
    "jais-2": _one(_by_letters(_THREE_DIGITS, spaces=_JAIS_SPACES)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _by_letters(r"\p{N}+")), whole_words=True),
    "k2-horizon": _one(
        _SUFFIX, r"'\x{17f}", _JOINED_WORD, _THREE_DIGITS, _SIGNS + r"[\r\n]*", _SPACES
    ),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan f2llmv2 domyn-edge solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": _one(_by_letters(_DIGIT)),
    "qwen35": _one(_by_letters(_DIGIT, letter=r"\p{L}\p{M}")),
    "laguna": PreTokenizer((r"\n+", _by_letters(_DIGIT))),
    "seed-coder": _one(_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _SIGNS, _SPACES),
    "ufakzeka": _one(_LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*", _SPACES),
    "exaone-moe": _one(_SUFFIX, _PHRASE, _DIGIT, _SIGNS + r"[\r\n/]?", _SPACES),
    "kimi-k2": _one(_KIMI_WORD, _THREE_DIGITS, _SIGNS + r"[\r\n]*", _SPACES),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": _GPT4O,
    "inkling2 granite-embed-multi-97m": replace(_GPT4O, whole_words=True),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(_TEKKEN, patterns=(_by_case(_either(_LATER_GROUP, _FIRST_GROUP)),)),
    "nemotron-3.5-embed": replace(_TEKKEN, replacements=((r"(?<=[\[<])\x{200c}", ""),)),
    "tiny_aya cohere2moe": PreTokenizer(
        (_THOUSANDS, _either(_MARKED_WORD, _THREE_DIGITS, _SIGNS + r"[\r\n/]*", _SPACES))
    ),
    "youtu": PreTokenizer(
        (_YOUTU_SCRIPTS, _either(_MARKED_WORD, _DIGIT, _SIGNS + r"[\r\n/]*", _SPACES)),
        whole_words=True,
    ),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 joyai-llm hunyuan-dense hy_v4": PreTokenizer(
        (_THREE_DIGITS, _KANA_AND_HAN, _DEEPSEEK_V3)
    ),
    "spark2_5": PreTokenizer((_THREE_DIGITS, _KANA_AND_HAN, _SPARK, _DIGIT)),
    "flint": PreTokenizer((_THREE_DIGITS, _KANA_AND_HAN, _FLINT)),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "superbpe": PreTokenizer((r"\p{N}+", _SUPERBPE)),
    "zonos3": _one(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),
    "sarvam-moe domyn-small": _BY_LINES,
    # Gemma 4 needs its BOS, though its first files said otherwise.
    "gemma4 granite-embed-multi-311m": replace(_BY_LINES, needs_bos=True),
    "mmbert": replace(
        _BY_LINES,
        patterns=(r"\n+", f"{SPACE}[^{SPACE}]*"),
        replacements=((rf"(?<![^\n])(?=[^\n {SPACE}])", SPACE),),
    ),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+"),
        alphabet="text",
        lowercases=True,
        replacements=((r"\s+", " "),),
    ),
}
PRE_TOKENIZERS = {name: pre for names, pre in _FAMILIES.items() for name in names.split()}


def find_pre_tokenizer(name: object) -> PreTokenizer:
    if name is None or name == "":
        log.warning(
            "The model names no pre-tokenizer (tokenizer.ggml.pre), so 'default' is used and "
            "replies may be worse. Convert or download the model again."
        )
        return PRE_TOKENIZERS["default"]
    if not isinstance(name, str) or name not in PRE_TOKENIZERS:
        raise ModelError(
            f"The pre-tokenizer {name!r:.60} is not supported. "
            "Upgrade layershift, or use a model with another tokenizer.ggml.pre."
        )
    return PRE_TOKENIZERS[name]
