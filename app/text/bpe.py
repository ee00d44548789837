"""Every kind of vocabulary as a BPE of the `tokenizers` library, which sees no control tokens."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from .vocabulary import NORMAL, SPACE, USER_DEFINED, Vocabulary, malformed

Merge = tuple[str, str]


def build_bpe(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    with _collector_paused():
        bpe = tokenizers.Tokenizer(_model(vocabulary))
    if vocabulary.split:
        cuts = [pre_tokenizers.Split(Regex(each), "isolated") for each in vocabulary.split.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        bpe.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    else:
        prefix = [normalizers.Prepend(SPACE)] if vocabulary.adds_space else []
        bpe.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        if vocabulary.kind == "gemma4":
            bpe.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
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
    merges = (
        _scored_merges(vocabulary) if vocabulary.kind == "llama" else _listed_merges(vocabulary)
    )
    options: dict[str, Any] = {"byte_fallback": vocabulary.split is None}
    if vocabulary.split:
        options["ignore_merges"] = vocabulary.split.whole_words
    elif vocabulary.unknown_id is not None:
        options["unk_token"] = vocabulary.tokens[vocabulary.unknown_id]
    try:
        return models.BPE(vocabulary.ids, merges, **options)
    except Exception as error:  # the library raises nothing narrower
        raise malformed(f"its merges do not fit its tokens ({str(error)!r:.120})") from None


def _listed_merges(vocabulary: Vocabulary) -> list[Merge]:
    lines = vocabulary.read_list("merges", str)
    return [line.partition(" ")[::2] for line in lines]


def _scored_merges(vocabulary: Vocabulary) -> list[Merge]:
    """SentencePiece joins whichever neighbours spell the token with the best score."""
    tokens, known = vocabulary.tokens, vocabulary.ids
    scores = vocabulary.read_column("scores", float, 0.0)
    ids = [id for id, kind in enumerate(vocabulary.types) if kind == NORMAL]
    # Runs of spaces share one score and grow from the left, which "longest first" reproduces.
    ids.sort(key=lambda id: (-scores[id], -len(tokens[id])))
    return [
        (left, right)
        for token in map(tokens.__getitem__, ids)
        for cut in range(1, len(token))
        if (right := token[cut:]) in known and (left := token[:cut]) in known
    ]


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
