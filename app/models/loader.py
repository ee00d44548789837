"""Finds a model file's architecture and traces it into a graph, from the header alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from ..core.batch import DRAFT
from ..core.errors import ModelError
from ..core.weights import Weight
from ..ir.graph import Graph, parameters_of
from ..ir.values import Op, require, weights_of
from ..model_io.fingerprint import fingerprint
from ..model_io.gguf_reader import GGUFFile
from . import rotary
from .base import BUILT_IN, Architecture
from .config import Config, Weights, refuse_unsupported_keys
from .dflash import DFlash

# These say how to round activations and the KV cache to small floats, which no kernel here does.
_ACTIVATION_SCALE = re.compile(r"\.(input|k|v)_scale$")


class DFlashDraft(NamedTuple):
    """A DFlash draft that has been traced into its target's graph."""

    file: GGUFFile
    block_size: int
    mask_token: int


@dataclass(frozen=True)
class Model:
    """A traced model: its graph, and the open files from which its weights are read."""

    file: GGUFFile
    graph: Graph
    trained_context: int
    overrides: Mapping[str, Any]  # keys that are read in place of the file's
    main_pass: list[object]  # each layer's hidden states, without any draft's operations
    draft_tokens: int = 0  # how many a step can verify
    dflash: DFlashDraft | None = None

    def read_into(self, weight: Weight, out: memoryview) -> None:
        if self.dflash and (part := weight.part - len(self.file.parts)) >= 0:
            return self.dflash.file.read_into(replace(weight, part=part), out)
        return self.file.read_into(weight, out)

    def expert_tensors(self, layers: Iterable[int]) -> dict[int, tuple[Weight, Weight, Weight]]:
        stacks = self.graph.stacks
        return {i: (stacks[i].gate, stacks[i].up, stacks[i].down) for i in layers}

    @cached_property
    def fingerprint(self) -> str:
        """The file's fingerprint. The first call blocks while it samples the weights."""
        return fingerprint(self.file)

    @property
    def longest_sequence(self) -> int:
        """The trained context length, unless flags scale the rope beyond it."""
        return max(self.trained_context, int(self.overrides.get(rotary.LONGEST_SEQUENCE, 0)))

    @property
    def vocabulary(self) -> int:
        return self.graph.logits.width


def trace_model(
    file: GGUFFile,
    draft_tokens: int = 0,
    dflash: GGUFFile | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Trace a model whose steps can verify `draft_tokens` draft tokens. `dflash` is traced into the
    same graph, and `overrides` are read in place of the file's keys."""
    if file.architecture == "dflash":
        raise ModelError(f"{file.path} is a draft. Serve its target, and give this as --draft.")
    try:
        kind = find_architecture(file.architecture)
    except ModelError as error:
        raise ModelError(f"{file.path} cannot be run: {error}") from error
    config = Config(file.metadata, file.architecture).overriding(overrides or {})
    if "prism.hadamard.version" in file.metadata:  # nothing else tells such weights from plain ones
        raise ModelError(f"{file.path} has Hadamard-rotated weights. Use a plain quantization.")
    try:
        refuse_unsupported_keys(config)
        architecture = kind(config, Weights(file.weights))
        hidden_states, main_pass = _trace(architecture)
        graph = Graph(main_pass, draft_tokens)
        if scaled := _scaled_weights(file.weights, graph):
            architecture = kind(config, Weights(file.weights | scaled))
            hidden_states, main_pass = _trace(architecture)
            graph = Graph(main_pass, draft_tokens)
        _check_tensors(file, architecture, graph)
        trained = config.count("context_length")
        model = Model(file, graph, trained, overrides or {}, main_pass, draft_tokens)
    except ModelError as error:
        raise ModelError(
            f"{file.path} is not a {file.architecture} model that layershift can run: {error}. "
            "Convert it again with a current llama.cpp, or get another copy."
        ) from error
    if not dflash:
        return model
    try:
        # Its parts are numbered after the target's, so that one reader serves both.
        own = {n: replace(w, part=w.part + len(file.parts)) for n, w in dflash.weights.items()}
        draft = DFlash(Config(dflash.metadata, "dflash"), Weights(own), architecture)
        context = draft.context(hidden_states, owner=f"draft-{fingerprint(dflash)[:16]}")
        graph = Graph(main_pass, draft_tokens, {"draft_kv": context}, {DRAFT: draft.block(context)})
        used = {w for op in (*graph.ops, *graph.side_ops) for w in _weights_in(op)}
        left = [name for name, weight in own.items() if weight not in used]
        require(not left, f"it has a tensor {(left or [''])[0]!r:.80}, which DFlash has no use for")
        mask = dflash.metadata.get("tokenizer.ggml.mask_token_id")
        is_known = type(mask) is int and 0 <= mask < model.vocabulary
        require(is_known, f"its mask token, {mask!r:.20}, is none of the model's")
        assert isinstance(mask, int)
        return replace(model, graph=graph, dflash=DFlashDraft(dflash, draft.size, mask))
    except ModelError as error:
        raise ModelError(
            f"{dflash.path} is no draft for {file.path.name}: {error}. "
            "Use the plain DFlash draft that was trained for this model."
        ) from error


def find_architecture(name: str) -> type[Architecture[Any]]:
    """Find the class for a `general.architecture`: a built-in one, or else a plug-in's."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    plug_ins = entry_points(group="layershift.architectures")
    if name not in plug_ins.names:
        known = ", ".join(sorted({*BUILT_IN, *plug_ins.names}))
        raise ModelError(f"its architecture, {name!r:.60}, is not supported. These are: {known}.")
    plug_in = plug_ins[name]
    try:
        architecture = plug_in.load()
        if not issubclass(architecture, Architecture):
            raise TypeError("it is no subclass of Architecture")
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"the plug-in {plug_in.value} failed ({cause}). Reinstall it.") from error
    return architecture  # type: ignore[no-any-return]


def _trace(architecture: Architecture[Any]) -> tuple[list[object], list[object]]:
    """Return the hidden states around every layer, and each layer's result as `Graph` takes it."""
    require(architecture.layers > 0, "it has no layers")
    hidden_states = [architecture.embed()]
    for index in range(architecture.layers):
        w = architecture.weights.of_layer(index)
        for name in architecture.attention_tensors if "attn_output" in w else ():
            require(name in w, f"the tensor {w.prefix}{name} is missing")
        hidden_states.append(architecture.layer(index, w, hidden_states[-1]))
    logits = architecture.head(hidden_states[-1])
    require(logits.op.per_output and logits.width == logits.op.width, "its head skips ops.outputs")
    return hidden_states, [*hidden_states[1:-1], logits]


def _check_tensors(file: GGUFFile, architecture: Architecture[Any], graph: Graph) -> None:
    """Check the tensors against the graph. An unread one implies a variant that would run wrong."""
    claimed = _names_read(graph) | set(filter(_ACTIVATION_SCALE.search, file.weights))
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


def _scaled_weights(weights: Mapping[str, Weight], graph: Graph) -> dict[str, Weight]:
    """Attach each `.scale` tensor to its weight, for `ops` to apply, and return those weights.

    NVFP4 and FP8 files have such tensors. One that the architecture reads itself is left alone.
    """
    read = _names_read(graph)
    return {
        name: replace(weights[name], scale=scale)
        for name in read
        if (scale := weights.get(name.removesuffix(".weight") + ".scale"))
        and scale.name not in read
    }


def _names_read(graph: Graph) -> set[str]:
    return {weight.name for op in graph.ops for weight in _weights_in(op)}


def _weights_in(op: Op) -> list[Weight]:
    return [weight for parameter in parameters_of(op) for weight in weights_of(parameter)]
