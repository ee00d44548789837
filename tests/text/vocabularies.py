"""Small vocabularies for the tests of text."""

import json
from functools import cache

import gguf
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from layershift.model_io.gguf_reader import GGUFFile
from layershift.text.tokenizer import Tokenizer
from tests.support import DATA

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
KINDS = ("llama", "gemma3", "gemma4")  # fixtures with byte-level BPE, SentencePiece and Gemma 4's


@cache
def _header(name):
    file = GGUFFile.open(DATA / f"{name}.gguf")
    file.close()
    return {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}


def metadata_of(name="llama", extra=None, **changes):
    """A fixture's vocabulary, with `extra` tokens by type. A change to None removes the key."""
    metadata = dict(_header(name))
    extra = extra or {}
    columns = {"tokens": extra, "token_type": extra.values(), "scores": [0.0] * len(extra)}
    for key, items in columns.items():
        if (key := f"tokenizer.ggml.{key}") in metadata:
            metadata[key] = [*metadata[key], *items]
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return {key: value for key, value in metadata.items() if value is not None}


@cache
def tokenizer_of(name="llama"):
    return Tokenizer(metadata_of(name))


def spelled(tokenizer, ids):
    return [tokenizer.piece(id, special=True).decode(errors="replace") for id in ids]


def greedy_vocabulary(texts, alphabet):
    """Tokens and merges that ignore word boundaries, so that any wrong cut changes the ids."""
    bpe, letters = tokenizers.Tokenizer(tokenizers.models.BPE()), ByteLevel.alphabet()
    if alphabet == "bytes":
        bpe.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    elif alphabet == "sentencepiece":
        texts = [text.replace(" ", "▁") for text in texts]
    else:  # a list of merges cannot hold a space
        texts = [word for text in texts for word in (text + text.lower()).split(" ")]
        letters.append(" ")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=6000, initial_alphabet=letters, show_progress=False
    )
    bpe.train_from_iterator(texts, trainer)
    model = json.loads(bpe.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(" ".join, model["merges"]))


def write_vocabulary(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        add = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
        add.get(type(value), writer.add_array)(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
