"""What a package needs to add an architecture. docs/adding-a-model.md shows how."""

from .ir import ops
from .ir.values import Value, require
from .models import blocks, rotary
from .models.base import Architecture
from .models.config import Config, Weights

__all__ = ["Architecture", "Config", "Value", "Weights", "blocks", "ops", "require", "rotary"]
