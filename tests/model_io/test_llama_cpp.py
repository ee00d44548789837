"""llama.cpp opens what we convert, and computes what transformers does from the checkpoint."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from layershift.model_io.resolve import DEFAULT_MODEL
from tests.model_io.tiny import TEXT, VARIANTS, save_checkpoint, save_sentencepiece
from tests.peer import llama_server

pytestmark = pytest.mark.slow


def logprob_error(post, model, tokens):
    """The largest difference among llama.cpp's ten likeliest next tokens."""
    reply = post("completion", prompt=tokens, n_predict=1, n_probs=10, grammar='root ::= "a"')
    top = reply["completion_probabilities"][0]["top_logprobs"]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
    return np.abs([token["logprob"] - float(expected[token["id"]]) for token in top]).max()


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models(variant, tmp_path, converted, llama_cpp):
    model = save_checkpoint(tmp_path, variant)
    tokens = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    with llama_server(llama_cpp, converted(tmp_path).path) as post:
        assert post("tokenize", content=TEXT)["tokens"] == tokens
        assert logprob_error(post, model, tokens) < 0.01


def test_sentencepiece(checkpoint, converted, llama_cpp):
    tokenizer, text = save_sentencepiece(checkpoint), TEXT + " Unseen: 日本"
    with llama_server(llama_cpp, converted(checkpoint).path) as post:
        assert post("tokenize", content=text)["tokens"] == tokenizer.encode(text).ids


def test_the_default_model(smollm, llama_cpp):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL.repo)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL.repo, dtype="float32")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with llama_server(llama_cpp, smollm) as post:
        assert post("apply-template", messages=messages)["prompt"] == prompt
        tokens = post("tokenize", content=prompt, add_special=True)["tokens"]
        assert tokens == tokenizer.encode(prompt)
        assert logprob_error(post, model, tokens) < 0.5
        assert "Paris" in post("completion", prompt=tokens, n_predict=12, temperature=0)["content"]
