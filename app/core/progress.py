"""How slow work tells whoever is watching."""

from collections.abc import Callable

# What is being done ("Downloading x.gguf"), bytes done, bytes in all. Called from any thread.
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` of a caller who is not watching."""
