"""The sampling that a request gets unless it asks for another."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core.errors import RequestError
from ..core.request import Sampling

log = logging.getLogger("layershift")

_PREFIX = "general.sampling."
_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_UNSUPPORTED = ("sequence", "xtc_probability", "mirostat")  # unless they are empty or 0


def default_sampling(metadata: Mapping[str, Any], flags: Mapping[str, Any]) -> Sampling:
    """The flags, then the file's `general.sampling.*` keys, then llama.cpp's defaults."""
    sampling = Sampling(**flags)
    for key, name in _FIELDS.items():
        if name in flags or (value := metadata.get(_PREFIX + key)) is None:
            continue
        # A float32's 0.95 reads as 0.949999988.
        change: dict[str, Any] = {name: round(value, 6) if isinstance(value, float) else value}
        try:
            sampling = replace(sampling, **change)
        except RequestError as error:
            log.warning("The model's %s%s is ignored: %s", _PREFIX, key, error)
    if unsupported := [_PREFIX + key for key in _UNSUPPORTED if metadata.get(_PREFIX + key)]:
        log.warning("The model's %s is ignored: there is no such sampler.", ", ".join(unsupported))
    return sampling
