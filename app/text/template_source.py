"""A chat template's text: the model's own, or that of --chat-template-file."""

from __future__ import annotations

import codecs
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import SettingError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 8 << 20  # a tokenizer_config.json can take a few MiB
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def embedded_sources(metadata: Mapping[str, Any]) -> tuple[str, str]:
    """The model's usual template, and the one for conversations with tools."""
    usual, for_tools = _usual_source(metadata), metadata.get("tokenizer.chat_template.tool_use")
    return usual, for_tools if isinstance(for_tools, str) and for_tools else usual


def _usual_source(metadata: Mapping[str, Any]) -> str:
    source = metadata.get("tokenizer.chat_template")
    if isinstance(source, str) and source.strip():
        return source.removeprefix("\ufeff")
    log.warning(
        "The model has no chat template, so ChatML is used. "
        "If replies look wrong, give one with --chat-template-file."
    )
    return CHATML


def read_sources(file: Path) -> tuple[str, str]:
    """The file's usual template, and the one for conversations with tools. It holds Jinja, or JSON
    with a `chat_template`, as transformers' chat_template.json and tokenizer_config.json do."""
    text = _read_text(file)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        if re.match(r'\s*\{\s*"', text) and '"chat_template"' in text:
            raise SettingError(
                f"--chat-template-file {file} is broken JSON. Copy it again."
            ) from None
        return text, text
    found = found.get("chat_template") if isinstance(found, dict) else found
    if isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {str(each.get("name")): each.get("template") for each in found}
    named = found if isinstance(found, dict) else {"default": found}
    usual, for_tools = named.get("default"), named.get("tool_use", named.get("default"))
    if not (isinstance(usual, str) and isinstance(for_tools, str) and usual.strip()):
        raise SettingError(
            f"--chat-template-file {file} is JSON without a chat_template. Give a Jinja file."
        )
    return usual, for_tools


def _read_text(file: Path) -> str:
    try:
        with Path(file).expanduser().open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SettingError(f"--chat-template-file {file} is too large to be a template.")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # from PowerShell
        source = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise SettingError(f"Cannot read --chat-template-file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingError(f"--chat-template-file {file} is not UTF-8 text.") from None
    if not source.strip():
        raise SettingError(f"--chat-template-file {file} is empty.")
    return re.sub(r"\r\n?", "\n", source)
