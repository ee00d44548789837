import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layershift.text.pretokenizer import PRE_TOKENIZERS
from layershift.text.special_tokens import special_token_pattern
from layershift.text.tokenizer import Detokenizer, Tokenizer
from tests.support import DATA
from tests.text.vocabularies import (
    CONTROL,
    KINDS,
    UNUSED,
    USER_DEFINED,
    metadata_of,
    spelled,
    tokenizer_of,
)

each_kind = pytest.mark.parametrize("name", KINDS)
# SentencePiece cannot tell its own symbol for a space from a space.
texts = st.text(st.characters(codec="utf-8", exclude_characters="▁"))
DISTINCT_PRE_TOKENIZERS = {pre: name for name, pre in reversed(PRE_TOKENIZERS.items())}.values()


@pytest.mark.parametrize("name", [*KINDS, "qwen35", "gpt-oss", "deepseek4", "granitemoe"])
def test_fixtures_tokenize_as_recorded(name):
    expected = np.load(DATA / f"{name}.npz")
    ids = Tokenizer.from_gguf(DATA / f"{name}.gguf").encode(str(expected["text"]), bos=True)
    assert ids[: len(expected["tokens"])] == expected["tokens"].tolist()


@each_kind
@given(text=texts)
def test_text_survives_a_round_trip(name, text):
    tokenizer = tokenizer_of(name)
    assert tokenizer.decode(tokenizer.encode(text, bos=True)) == text


@pytest.mark.parametrize("pre", DISTINCT_PRE_TOKENIZERS)
def test_no_pre_tokenizer_loses_text_or_chokes_on_long_runs(pre):
    kind = "llama" if PRE_TOKENIZERS[pre].alphabet == "bytes" else "gemma4"
    tokenizer = Tokenizer(metadata_of(kind, model="gpt2", pre=pre))
    text = "".join(run * 30_000 + "x" for run in ("a", "A", " ", "\n", "7", "!", "字", " \n"))
    if pre == "soprano":  # it keeps neither case nor runs of spaces
        assert tokenizer.decode(tokenizer.encode(text)) == " ".join(text.lower().split())
    elif pre == "mmbert":  # it starts every line with a space
        assert tokenizer.decode(tokenizer.encode(text)).split() == text.split()
    else:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@each_kind
def test_huge_texts_are_cut_where_it_changes_no_token(name, monkeypatch):
    rng, tokenizer = random.Random(0), tokenizer_of(name)
    words = ["the", " weather", ",", " there", "\n", "  ", "天气", "😀", "12345", "'s", "<bos>"]
    texts = ["".join(rng.choices(some, k=4000)) for some in (words, words[:1] + words[6:8])]
    wholes = [tokenizer.encode(text, bos=True) for text in texts]
    monkeypatch.setattr("layershift.text.tokenizer.WINDOW", 1501)
    assert [tokenizer.encode(text, bos=True) for text in texts] == wholes


@each_kind
def test_special_tokens_are_read_and_shown_only_on_request(name):
    tokenizer = tokenizer_of(name)
    assert tokenizer.bos_id not in tokenizer.encode("a<bos>b")
    ids = tokenizer.encode("a<bos>b", special=True)
    assert spelled(tokenizer, ids) == ["a", "<bos>", "b"]
    assert tokenizer.decode(ids) == "ab"
    assert tokenizer.decode(ids, special=True) == "a<bos>b"


def test_merges_cannot_build_a_special_token():
    metadata = metadata_of("gemma4", {"《": 1, "》": 1, "《》": CONTROL}, merges=["《 》"])
    tokenizer = Tokenizer(metadata)
    assert spelled(tokenizer, tokenizer.encode("《》")) == ["《", "》"]


@each_kind
def test_user_defined_tokens_are_always_read_and_shown(name):
    tokenizer = Tokenizer(metadata_of(name, {"<think é>": USER_DEFINED}))
    ids = tokenizer.encode("a<think é>b")
    assert spelled(tokenizer, ids) == ["a", "<think é>", "b"]
    assert tokenizer.decode(ids) == "a<think é>b"


@given(st.lists(st.text("<a|>", min_size=1, max_size=40), max_size=30), st.text("<a|>"))
def test_the_longest_special_token_wins(tokens, tail):
    pattern = special_token_pattern(tokens)
    for text in [tail, *(token + tail for token in tokens)]:
        match = pattern.match(text)
        longest = max(filter(text.startswith, tokens), key=len, default=None)
        assert (match and match[0]) == longest


def test_bos_is_added_once_and_only_if_the_file_asks():
    tokenizer = tokenizer_of()
    assert tokenizer.encode("") == []
    assert tokenizer.encode("", bos=True) == [tokenizer.bos_id]
    assert tokenizer.encode("<bos>", bos=True, special=True) == [tokenizer.bos_id]
    assert Tokenizer(metadata_of(add_bos_token=False)).encode("", bos=True) == []


@each_kind
def test_lone_surrogates_become_replacement_characters(name):
    tokenizer = tokenizer_of(name)
    assert tokenizer.decode(tokenizer.encode("a\ud83d b\udc00\ud83d\ude42")) == "a� b�🙂"


def test_sentencepiece_merges_by_score_not_by_position():
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "ab", "bc"]
    for scores, expected in ([-1.0, -2.0], [" ", "ab", "c"]), ([-2.0, -1.0], [" ", "a", "bc"]):
        metadata = {"model": "llama", "tokens": tokens, "scores": [0.0] * 7 + scores}
        tokenizer = Tokenizer({f"tokenizer.ggml.{key}": item for key, item in metadata.items()})
        assert spelled(tokenizer, tokenizer.encode("abc")) == expected


def test_the_space_that_sentencepiece_adds_is_dropped_only_at_the_start():
    tokenizer = Tokenizer(metadata_of("gemma3", add_space_prefix=True))
    ids = tokenizer.encode(" the end", bos=True)
    assert tokenizer.decode(ids) == " the end"
    assert "".join(map(Detokenizer(tokenizer, at_start=True).push, ids)) == " the end"
    assert "".join(map(Detokenizer(tokenizer).push, ids)) == "  the end"


@each_kind
@given(ids=st.lists(st.integers(-2, 520)), special=st.booleans())
def test_streaming_any_ids_equals_decoding_them_at_once(name, ids, special):
    tokenizer = tokenizer_of(name)
    stream = Detokenizer(tokenizer, special=special, at_start=True)
    text = "".join(map(stream.push, ids)) + stream.flush()
    assert text == tokenizer.decode(ids, special=special)


@each_kind
def test_a_split_character_is_held_back(name):
    tokenizer = tokenizer_of(name)
    stream, ids = Detokenizer(tokenizer), tokenizer.encode("𒀱")
    assert [stream.push(id) for id in ids] == ["", "", "", "𒀱"]
    assert [stream.push(ids[0]), stream.flush(), stream.flush()] == ["", "�", ""]


def test_padding_gives_no_text():
    tokenizer = Tokenizer(metadata_of(extra={"[PAD512]": UNUSED}))
    assert len(tokenizer) == 513
    assert [tokenizer.piece(id, special=True) for id in (512, 513, -1)] == [b""] * 3
