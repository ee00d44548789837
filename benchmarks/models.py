"""The real models that benchmarks use, converted and quantized once."""

import subprocess
from pathlib import Path

from layershift.core.settings import default_cache_dir
from layershift.models.checkpoints import convert

from .random_model import write_random_model

REPOSITORIES = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def model_file(name: str, llama_cpp: Path | None = None) -> Path:
    """For a path, "smollm2-360m:Q4_K_M", or a name from `random_model`. K-quants need llama.cpp."""
    if name.endswith(".gguf"):
        return Path(name)
    base, _, quantization = name.partition(":")
    path = default_cache_dir() / "benchmarks" / f"{name.replace(':', '-')}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial, wide = path.with_suffix(".partial"), path.with_suffix(".f16")
        if base not in REPOSITORIES:
            write_random_model(base, partial)
        elif quantization == "Q8_0":
            convert(REPOSITORIES[base], partial, "q8_0")
        else:
            convert(REPOSITORIES[base], wide, "f16")
            command = [(llama_cpp or Path()) / "llama-quantize", wide, partial, quantization]
            subprocess.run(command, check=True, capture_output=True)
            wide.unlink()
        partial.rename(path)
    return path
