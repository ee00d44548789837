import json

import pytest
from gguf import TokenType

from layershift.model_io.convert.checkpoint import CheckpointConfig
from layershift.model_io.convert.tokenizer import read_vocabulary
from tests.model_io.support import refused
from tests.model_io.tiny import edit_json, save_sentencepiece

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def keys(folder):
    found = read_vocabulary(CheckpointConfig.read(folder))
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): found[key] for key in found}


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split, BYTES | {"use_regex": False}]


def set_stages(folder, stages, whole_words=False):
    path = folder / "tokenizer.json"
    model = json.loads(path.read_text())["model"] | {"ignore_merges": whole_words}
    edit_json(path, model=model, pre_tokenizer={"type": "Sequence", "pretokenizers": stages})


@pytest.mark.parametrize(
    ("name", "stages", "whole_words"),
    [
        ("gpt-2", [BYTES], False),
        ("smollm", [{"type": "Digits", "individual_digits": True}, BYTES], False),
        ("llama-bpe", split_by(LLAMA3), True),
        ("dbrx", split_by(LLAMA3), False),
        ("qwen2", split_by(LLAMA3.replace("{1,3}", "")), False),
        ("tekken", split_by(TEKKEN), True),
    ],
)
def test_pre_tokenizers_are_recognised(checkpoint, name, stages, whole_words):
    set_stages(checkpoint, stages, whole_words)
    assert keys(checkpoint)["pre"] == name


def test_an_unknown_pre_tokenizer_is_named(checkpoint):
    set_stages(checkpoint, [{"type": "Punctuation"}, BYTES])
    with refused("Punctuation + ByteLevel", "llama-bpe"):
        keys(checkpoint)


def test_added_tokens_and_padding(checkpoint):
    added = {"300": {"content": "<think>"}, "301": {"content": "<|end|>", "special": False}}
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder=added)
    edit_json(checkpoint / "generation_config.json", eos_token_id=[2, 301])
    found = keys(checkpoint)
    assert len(found["tokens"]) == 384
    assert found["tokens"][300:302] == ["<think>", "<|end|>"]
    kinds = [TokenType(kind).name for kind in found["token_type"][299:303]]
    assert kinds == ["NORMAL", "USER_DEFINED", "CONTROL", "UNUSED"]
    assert [found[f"{role}_token_id"] for role in ("bos", "eos", "eot")] == [1, 2, 301]


def test_bos_follows_the_post_processor_unless_a_setting_says_otherwise(checkpoint):
    assert not keys(checkpoint)["add_bos_token"]
    frame = {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}, {"Sequence": {}}]}
    processors = {"type": "Sequence", "processors": [BYTES, frame]}
    edit_json(checkpoint / "tokenizer.json", post_processor=processors)
    assert keys(checkpoint)["add_bos_token"] and not keys(checkpoint)["add_eos_token"]
    edit_json(checkpoint / "tokenizer_config.json", add_bos_token=False)
    assert not keys(checkpoint)["add_bos_token"]


def test_chat_templates(checkpoint):
    assert keys(checkpoint)["chat_template"] == "{{ 1 }}"
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    found = keys(checkpoint)
    assert (found["chat_template"], found["chat_template.tool_use"]) == ("a", "b")
    (checkpoint / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert keys(checkpoint)["chat_template"] == "one\ntwo"


def test_sentencepiece_scores_follow_the_merges(checkpoint):
    merges = json.loads(save_sentencepiece(checkpoint).to_str())["model"]["merges"]
    found = keys(checkpoint)
    assert (found["model"], found["add_space_prefix"]) == ("llama", True)
    kinds = [TokenType(kind).name for kind in found["token_type"][:4]]
    assert kinds == ["UNKNOWN", "CONTROL", "CONTROL", "BYTE"]
    scores = [found["scores"][found["tokens"].index("".join(pair))] for pair in merges]
    assert scores == sorted(set(scores), reverse=True)
