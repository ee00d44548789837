"""The JSON files beside a checkpoint's tensors."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import ModelError


def read_text(path: Path) -> str:
    """The file's text, the same whether or not an editor gave it a BOM or CRLF."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. Download the whole checkpoint.") from None
    except (OSError, UnicodeError) as error:
        raise ModelError(f"{path} cannot be read: {error}. Download it again.") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. Download it again.")
    return content


@dataclass(frozen=True)
class Config:
    """`config.json`, or a section of it. A null counts as absent, as it does in transformers."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Config:
        return cls(folder / "config.json", read_json(folder / "config.json"))

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**32:
            raise self._invalid(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self._invalid(key, "a positive number")
        return float(value)

    def section(self, key: str) -> Config:
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self._invalid(key, "an object")
        return Config(self.path, values)

    def require(self, key: str, *supported: object) -> None:
        """Refuse a setting that the GGUF could not express, rather than convert it wrongly."""
        if self.get(key) not in (None, *supported):
            choices = ", ".join(map(str, supported)) or "none"
            raise ModelError(
                f"{self.path} has {key} {self.get(key)!r:.60}, which cannot be converted "
                f"(supported: {choices}). Use a ready-made GGUF of this model."
            )

    def _invalid(self, key: str, wanted: str) -> ModelError:
        found = f"not {self.get(key)!r:.40}" if key in self.values else "and has none"
        return ModelError(f"{self.path} needs {wanted} for {key}, {found}. Correct the file.")
