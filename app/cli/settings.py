"""From flags as they were typed to what a command needs: a model, settings, keys and URLs."""

import csv
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from ..core.errors import LayershiftError, SettingError
from ..core.request import Sampling
from ..core.settings import ALL_LAYERS, Settings
from .habits import ON, ON_OFF, UsageError


def model_of(invocation: typer.Context) -> str | None:
    model, flagged = invocation.params["model"], invocation.params["model_flag"]
    source = invocation.get_parameter_source("model_flag")
    if model and source and source.name == "COMMANDLINE":
        raise UsageError(f"Name one model, not both {model!r} and {flagged!r}.")
    return model or flagged  # type: ignore[no-any-return]


def settings_of(invocation: typer.Context) -> Settings:
    """A parameter that is named as a field of `Settings` or `Sampling` sets that field."""
    given = dict(invocation.params)
    try:
        given["devices"] = ",".join(given["devices"] or ()) or None
        given["gpu_layers"] = _gpu_layers(given["gpu_layers"])
        given["balance"] = _switch("--balance", given.get("balance") or "auto")
        given["expert_options"] = expert_options_of(given["expert_options"])
        if given["all_cpu_moe"]:
            given["cpu_moe"] = ALL_LAYERS
        for name in ("context", "parallel", "threads", "rope_freq_base", "yarn_orig_ctx"):
            if given[name] in (0, -1):  # how llama.cpp's users let the server choose
                del given[name]
        sampling = {
            name: value for name, value in _own(Sampling, given).items() if value is not None
        }
        Sampling(**sampling)  # a bad value is refused now, and not once the model has loaded
        return Settings(**_own(Settings, given), sampling=sampling)
    except LayershiftError as error:
        raise UsageError(str(error)) from None


def key_of(flag: str, typed: str | None) -> str | None:
    """An empty one is most likely an unset shell variable, and must not open the server."""
    if typed is None:
        return None
    if not (typed.strip() and typed.strip().isprintable()):
        raise UsageError(f"{flag} takes one line of printable text, and not an empty one.")
    return typed.strip()


def api_keys_of(typed: str | None, file: str | None) -> list[str]:
    """The keys of `--api-key` and `--api-key-file`, in llama-server's forms. Either must give at
    least one, so that a slip never opens the server."""
    keys = []
    if typed is not None:
        (listed,) = csv.reader([key_of("--api-key", typed) or ""], skipinitialspace=True)
        keys += _some_keys("--api-key", listed)
    if file is not None:
        try:
            lines = Path(file).expanduser().read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise UsageError(f"--api-key-file {file} cannot be read: {cause}. Check it.") from None
        uncommented = [line for line in lines if not line.lstrip().startswith("#")]
        keys += _some_keys("--api-key-file", uncommented)
    return keys


def _some_keys(flag: str, items: list[str]) -> list[str]:
    if not (keys := [key_of(flag, item) or "" for item in items if item.strip()]):
        raise UsageError(f"{flag} holds no key. Give one, or leave the flag out.")
    return keys


def is_shared(cache_scope: str) -> bool:
    if (word := cache_scope.strip().lower()) not in ("client", "shared"):
        raise UsageError(f"--cache-scope takes client or shared, not {cache_scope!r:.60}.")
    return word == "shared"


def url_of(typed: str) -> str:
    """A server's root, also from "host:8080" or its /v1."""
    url = typed.strip().rstrip("/").removesuffix("/v1")
    return url if "://" in url else f"http://{url}"


def expert_options_of(typed: Iterable[str] | None) -> dict[str, str]:
    options = {}
    for item in typed or ():
        key, equals, value = item.partition("=")
        if not (equals and key.strip()):  # not quoted, as it may be a secret
            raise UsageError("--expert-option takes KEY=VALUE, such as threads=8.")
        options[key.strip()] = value.strip()
    return options


def _own(kind: type[Settings | Sampling], given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _gpu_layers(typed: str | None) -> int | None:
    if typed is None or typed.strip().lower() in ("all", "auto", "max"):
        return None
    try:
        return int(typed)
    except ValueError:
        raise SettingError(f"-ngl takes a number of layers, or all; got {typed!r}.") from None


def _switch(flag: str, typed: str) -> bool | None:
    if (word := typed.strip().lower()) not in ON_OFF:
        raise SettingError(f"{flag} takes on or off, not {typed!r}.")
    return None if word == "auto" else word in ON
