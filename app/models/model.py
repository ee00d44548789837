"""A model file, recorded as a graph. Only the header is read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..core.errors import ModelError
from ..files.fingerprint import fingerprint
from ..files.gguf_file import GGUFFile
from ..kernels.graph import Graph, parameters_of
from ..kernels.parameters import weights_of
from ..kernels.values import require
from .architecture import Architecture
from .registry import find_architecture
from .source import Config, Weights


@dataclass(frozen=True)
class Model:
    file: GGUFFile
    graph: Graph
    trained_context: int

    @cached_property
    def fingerprint(self) -> str:
        """Blocks: it samples the weights."""
        return fingerprint(self.file)

    @property
    def vocabulary(self) -> int:
        return self.graph.logits.width


def record_model(file: GGUFFile) -> Model:
    try:
        kind = find_architecture(file.architecture)
    except ModelError as error:
        raise ModelError(f"{file.path} cannot be run: {error}") from error
    config = Config(file.metadata, file.architecture)
    if "prism.hadamard.version" in file.metadata:  # nothing else tells such weights from plain ones
        raise ModelError(f"{file.path} has Hadamard-rotated weights. Use a plain quantization.")
    try:
        require(config.flag("attention.causal", True), "its attention is not causal")
        architecture = kind(config, Weights(file.weights))
        graph = _record(architecture)
        _check_tensors(file, architecture, graph)
        return Model(file, graph, config.count("context_length"))
    except ModelError as error:
        raise ModelError(
            f"{file.path} is not a {file.architecture} model that layershift can run: {error}. "
            "Convert it again with a current llama.cpp, or get another copy."
        ) from error


def _record(architecture: Architecture[Any]) -> Graph:
    require(architecture.layers > 0, "it has no layers")
    carries = [architecture.embed()]
    for index in range(architecture.layers):
        w = architecture.weights.of_layer(index)
        for name in architecture.attention_tensors if "attn_output" in w else ():
            require(name in w, f"the tensor {w.prefix}{name} is missing")
        carries.append(architecture.layer(index, w, carries[-1]))
    logits = architecture.head(carries[-1])
    require(logits.op.per_output and logits.width == logits.op.width, "its head skips ops.outputs")
    return Graph([*carries[1:-1], logits])


def _check_tensors(file: GGUFFile, architecture: Architecture[Any], graph: Graph) -> None:
    """A tensor that nothing reads means a variant that would give wrong answers in silence."""
    claimed = {w.name for op in graph.ops for p in parameters_of(op) for w in weights_of(p)}
    left = [name for name in file.weights if not (name in claimed or architecture.is_unused(name))]
    named = ", ".join(f"{name!r:.80}" for name in left[:3])
    require(not left, f"no layer uses {named}{' and more' * (len(left) > 3)}")
    if embedding := architecture.weights.get("token_embd"):
        wrong = f"{embedding.name} has rows of {embedding.columns}, not {architecture.width}"
        require(embedding.columns == architecture.width, wrong)
    vocabulary = graph.logits.width
    for op in graph.ops:
        if not op.function and (table := op.arguments.get("table")):  # looked up by token id
            (weight,) = weights_of(table)
            require(weight.rows >= vocabulary, f"{weight.name} has fewer than {vocabulary} rows")
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    require(
        not isinstance(tokens, list) or len(tokens) <= vocabulary, "it has more tokens than logits"
    )
