"""What the self-test and the autotuner have found on a GPU, kept so that they run only once."""

from __future__ import annotations

import hashlib
import logging
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import msgspec

from ...model_io.atomic import replacing
from . import runtime

log = logging.getLogger("layershift")


class Findings(msgspec.Struct):
    """The stored form. It is only a cache, so a file that cannot be read counts as empty."""

    format: Literal[1] = 1
    passed: set[str] = set()
    failed: dict[str, str] = {}  # why; each start tries these again
    crashed: set[str] = set()  # they ended the process, so no start tries them
    microseconds: dict[str, dict[str, float]] = {}  # of each candidate


class KernelRecord:
    """The findings for one GPU with this driver, these library versions and this code."""

    def __init__(self, folder: Path, gpu: int) -> None:
        identity = repr((runtime.gpu_description(gpu), _triton_version(), _code_digest()))
        self._path = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
        self.findings, self._can_save = self._read(), True

    def note(self, key: str, problem: str | None) -> None:
        if problem:
            self.findings.failed[key] = problem
        else:
            self.findings.passed.add(key)

    def save(self) -> None:
        """Write the findings, with any that another shard or process has saved meanwhile."""
        own, saved = self.findings, self._read()
        own.passed |= saved.passed - own.failed.keys()
        own.crashed |= saved.crashed
        own.failed = {
            k: why for k, why in (saved.failed | own.failed).items() if k not in own.passed
        }
        own.microseconds = saved.microseconds | own.microseconds
        if own == saved or not self._can_save:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as temp:
                temp.write_bytes(msgspec.json.encode(own, order="sorted"))
        except OSError as error:
            self._can_save = False
            log.warning(
                "The kernels' self-test is not saved to %s (%s), so each start repeats it. "
                "Check --cache-dir and its free space.",
                self._path.parent,
                error.strerror or error,
            )

    def _read(self) -> Findings:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Findings)
        except (OSError, msgspec.DecodeError, UnicodeError):
            return Findings()


def _triton_version() -> str:
    try:
        return version("triton")
    except PackageNotFoundError:
        return "none"


@cache
def _code_digest() -> str:
    here = Path(__file__).parent
    files = sorted([*here.rglob("*.py"), *(here.parents[1] / "kernels").rglob("*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
