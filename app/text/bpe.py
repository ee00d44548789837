"""Every kind of vocabulary as a BPE of the `tokenizers` library, which sees no control tokens."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from .merges import scored_merges
from .splits import SPACE
from .vocabulary import USER_DEFINED, Vocabulary, malformed


def build_bpe(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    with _collector_paused():
        bpe = tokenizers.Tokenizer(_model(vocabulary))
    split = vocabulary.split
    edits: list[Any] = [normalizers.Lowercase()] * split.lowercases
    edits += [normalizers.Replace(Regex(old), new) for old, new in split.replacements]
    edits += [normalizers.Prepend(SPACE)] * vocabulary.adds_space
    cuts: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in split.patterns]
    if split.alphabet == "sentencepiece":
        edits.append(normalizers.Replace(" ", SPACE))
    elif split.alphabet == "bytes":
        cuts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    bpe.normalizer, bpe.pre_tokenizer = normalizers.Sequence(edits), pre_tokenizers.Sequence(cuts)
    # Tokens such as <think> are found in any text, before it is cut into words.
    bpe.add_tokens(
        [
            AddedToken(vocabulary.tokens[id], normalized=False)
            for id, kind in enumerate(vocabulary.types)
            if kind == USER_DEFINED and id not in vocabulary.control_ids
        ]
    )
    return bpe


def _model(vocabulary: Vocabulary) -> models.BPE:
    merges = scored_merges(vocabulary) if vocabulary.kind == "llama" else _listed_merges(vocabulary)
    spells_text = vocabulary.split.alphabet != "bytes"
    options: dict[str, Any] = {"ignore_merges": vocabulary.split.whole_words}
    options["byte_fallback"] = spells_text
    if spells_text and vocabulary.unknown_id is not None:
        options["unk_token"] = vocabulary.tokens[vocabulary.unknown_id]
    try:
        return models.BPE(vocabulary.ids, merges, **options)
    except Exception as error:  # the library raises nothing narrower
        raise malformed(f"its merges do not fit its tokens ({str(error)!r:.120})") from None


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    lines = vocabulary.read_list("merges", str)
    # The library reports other bad merges, but panics at this kind.
    if _longest(lines) - 1 > _longest(vocabulary.tokens):
        raise malformed("its merges do not fit its tokens (one is longer than any token)")
    return [line.partition(" ")[::2] for line in lines]


def _longest(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Half a million new tuples would set off collection after collection, none of any use."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
