"""A chat template's text: the model's own, or that of --chat-template-file."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import SettingError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def embedded_source(metadata: Mapping[str, Any]) -> str:
    source = metadata.get("tokenizer.chat_template")
    if isinstance(source, str) and source.strip():
        return source.removeprefix("\ufeff")
    log.warning(
        "The model has no chat template, so ChatML is used. "
        "If replies look wrong, give one with --chat-template-file."
    )
    return CHATML


def read_source(file: Path) -> str:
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
