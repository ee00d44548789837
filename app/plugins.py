"""What a package needs to add an architecture. docs/adding-a-model.md shows how."""

from .kernels import ops
from .kernels.values import Value, require
from .models import blocks, rotary
from .models.architecture import Architecture
from .models.source import Config, Weights

__all__ = ["Architecture", "Config", "Value", "Weights", "blocks", "ops", "require", "rotary"]
