"""Architectures by the name that a GGUF gives them: ours, and those of installed plug-ins."""

from __future__ import annotations

from importlib.metadata import entry_points
from typing import Any

from ..core.errors import ModelError
from .architecture import Architecture
from .deepseek4 import DeepSeek4
from .gemma3 import Gemma3
from .gemma4 import Gemma4
from .gpt_oss import GptOss
from .granite import Granite
from .laguna import Laguna
from .llama import Llama
from .qwen import Qwen2, Qwen3
from .qwen35 import Qwen35

BUILT_IN: dict[str, type[Architecture[Any]]] = {
    "deepseek4": DeepSeek4,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "granite": Granite,
    "granitemoe": Granite,
    "laguna": Laguna,
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "qwen3moe": Qwen3,
}


def find_architecture(name: str) -> type[Architecture[Any]]:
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
