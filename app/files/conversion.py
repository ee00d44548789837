"""Converts a safetensors checkpoint to a GGUF, by its architecture's recipe."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType

from ..core.errors import ModelError, SettingError
from ..core.progress import Progress
from .checkpoint import INDEX, Checkpoint, tensor_files
from .config import Config
from .recipe import Recipe
from .source import Source
from .vocabulary import read_vocabulary
from .writer import write_gguf

TYPES = ("f16", "bf16", "q8_0")
SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)


def parse_type(typed: str) -> str:
    if (name := typed.strip().lower()) not in TYPES:
        raise SettingError(f"--type must be one of {', '.join(TYPES)}, not {typed!r:.40}.")
    return name


def is_checkpoint(files: list[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in files)


def not_a_checkpoint(where: str, files: list[str]) -> ModelError:
    if "adapter_config.json" in files:
        cause = "is a LoRA adapter, not a model. Merge it into its base model and pass that."
    elif any(name.lower().endswith(".gguf") for name in files):
        cause = "holds GGUF files and no safetensors. Serve it as it is."
    elif any(name.endswith((".bin", ".pth")) and "/" not in name for name in files):
        cause = "holds only a PyTorch checkpoint. Save it as safetensors, or use a GGUF of it."
    else:
        cause = "holds neither a GGUF nor config.json with safetensors. Name a model's own folder."
    return ModelError(f"{where} {cause}")


def convert_source(
    recipes: Mapping[str, Recipe], source: Source, output: Path, type: str, progress: Progress
) -> None:
    """`recipes` are by class or `model_type`. What can be refused is, before the large download."""
    if not is_checkpoint(source.files) or "config.json" not in source.files:
        raise not_a_checkpoint(source.name, source.files)
    folder = source.fetch(["config.json"], progress)
    config = Config.read(folder)
    classes = config.get("architectures")  # a draft has the `model_type` of a whole model
    names = [*(classes if isinstance(classes, list) else ()), config.get("model_type")]
    recipe = next(filter(None, (recipes.get(str(name)) for name in names)), None)
    if recipe is None:
        raise ModelError(
            f"{source.name} has the architecture {config.get('model_type')!r:.40}"
            f"{f' ({names[0]!s:.40})' * (len(names) > 1)}, which cannot be "
            f"converted (supported: {', '.join(recipes)}). Use a ready-made GGUF of this model."
        )
    if config.get("quantization_config"):
        raise ModelError(
            f"{source.name} is already quantized (GPTQ, AWQ, FP8 or the like). "
            "Use the unquantized checkpoint, or a GGUF of it."
        )
    metadata = {
        "general.type": "model",
        "general.name": source.title,
        "general.file_type": int(LlamaFileType[f"MOSTLY_{type.upper()}"]),
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    for key, value in recipe.metadata(config).items():
        metadata[f"{recipe.architecture}.{key}"] = value
    source.fetch([name for name in SMALL_FILES if name in source.files], progress)
    metadata |= (recipe.vocabulary or read_vocabulary)(config)

    source.fetch([name for name in tensor_files(folder) if name in source.files], progress)
    with closing(Checkpoint(folder)) as checkpoint:
        if output.exists() and any(output.samefile(part.path) for part in checkpoint.parts):
            raise ModelError(f"{output} is a part of the checkpoint. Name another file to write.")
        tensors = list(recipe.tensors(config, checkpoint))
        # Old checkpoints store the rope frequencies, which follow from the metadata.
        if unknown := sorted(name for name in checkpoint.untaken if "inv_freq" not in name):
            raise ModelError(
                f"{source.name} holds tensor {unknown[0]!r:.80}, which {recipe.architecture} has "
                "no place for. Use a ready-made GGUF of this model."
            )
        kind = GGMLQuantizationType[type.upper()]
        write_gguf(
            output,
            recipe.architecture,
            metadata,
            tensors,
            checkpoint,
            kind,
            progress,
            source.has_weights,
        )
