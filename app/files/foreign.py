"""Names the files that people mistake for a model."""

from collections.abc import Mapping
from typing import Any

SNIFF_BYTES = 512

_OLD_GGML = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!")


def describe_foreign(start: bytes) -> str:
    """What a file that begins with `start` is instead of a GGUF, and what to do about it."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty. Download it again."
    if b"GGUF".startswith(start):
        return "is truncated: it ends inside its header. Download it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull` in its folder."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return "is an HTML page, not the model. Pass the page's address as the model instead."
    if start[8:10] == b'{"' and not any(start[4:8]):
        return "is a safetensors file, not a GGUF. Pass its folder, which is converted once."
    if start.startswith(b"PK\x03\x04"):
        return "is a zip archive or a PyTorch checkpoint, not a GGUF. Use a GGUF or safetensors."
    if start.startswith(_ARCHIVES):
        return "is a compressed archive, not a GGUF. Unpack it first."
    if start.startswith(_OLD_GGML):
        return "is in the old GGML format, which GGUF replaced. Download a GGUF of the model."
    if text.startswith(b"{"):
        return "is JSON, not a GGUF. Pass a .gguf file, or the folder of a safetensors model."
    if not any(start):
        return "starts with zeros, as an unfinished download does. Download it again."
    return f"is not a GGUF file: it starts with {start[:8]!r}. Pass a .gguf file."


def describe_companion(metadata: Mapping[str, Any]) -> str | None:
    """The same for a sound GGUF that only accompanies a model; None for a model."""
    kind = metadata.get("general.type")
    if kind in ("mmproj", "projector") or metadata.get("general.architecture") == "clip":
        return "is a vision projector, not a language model. Pass the GGUF without mmproj."
    if kind == "adapter" or "adapter.type" in metadata:
        return "is a LoRA adapter, not a model. Merge it into its base model and pass that."
    if kind == "imatrix" or "imatrix.chunk_count" in metadata:
        return "is an importance matrix (imatrix), not a model. Pass one of the quantized GGUFs."
    return None
