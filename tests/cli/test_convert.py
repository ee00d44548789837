import json

import numpy as np
from gguf import GGUFReader
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer

from tests.cli.harness import failure, run


def write_checkpoint(folder):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a b ab ab ab"], special_tokens=["</s>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    words, width = tokenizer.get_vocab_size(), 32
    config = {"model_type": "llama", "vocab_size": words, "eos_token_id": 0}
    config |= {"hidden_size": width, "intermediate_size": width, "tie_word_embeddings": True}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (words, width), "norm": (width,)}
    shapes |= {f"layers.0.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    tensors = {f"model.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def test_a_folder_becomes_a_gguf_of_the_type_asked_for(tmp_path):
    write_checkpoint(tmp_path)
    result = run("convert", tmp_path, "-o", "~/out.gguf", "--type", "BF16", HOME=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert f"Wrote {tmp_path / 'out.gguf'}" in result.stdout
    types = {
        tensor.name: tensor.tensor_type for tensor in GGUFReader(tmp_path / "out.gguf").tensors
    }
    assert types["blk.0.attn_q.weight"].name == "BF16"


def test_a_folder_without_a_model_is_one_line_and_no_file(tmp_path):
    assert str(tmp_path) in failure(run("convert", tmp_path, "-o", tmp_path / "out.gguf"), 1)
    assert list(tmp_path.iterdir()) == []
