"""Compiled grammars, and the matchers that follow replies through them."""

from __future__ import annotations

import asyncio
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import _lib

from ..core.errors import EngineError, RequestError
from . import trial
from .guidance import Index, State
from .tokenizer import Tokenizer

CACHED_GRAMMARS = 16
COMPILE_SECONDS = 5


class Grammars:
    """One thread compiles, so a crowd of new schemas takes one core and no other pool's threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._index: Index | None = None
        self._cache: dict[str, CompiledGrammar] = {}  # the latest used comes last
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="layershift-grammar")

    async def compile(self, source: str) -> CompiledGrammar:
        if (grammar := self._cache.get(source)) is None:
            grammar = await asyncio.wrap_future(self._thread.submit(self._compile, source))
        self._cache.pop(source, None)
        self._cache[source] = grammar
        if len(self._cache) > CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        return grammar

    def _compile(self, source: str) -> CompiledGrammar:
        if grammar := self._cache.get(source):  # it was ahead in the queue
            return grammar
        _try_apart(source)
        self._index = self._index or Index(self._tokenizer)
        state = self._index.compile(source)
        if state.mask() is None:
            raise RequestError(f"The schema or grammar cannot be enforced: {_cause(state)}.")
        return CompiledGrammar(state)


class CompiledGrammar:
    def __init__(self, start: State) -> None:
        self._start = start

    def start(self) -> GrammarMatcher:
        return GrammarMatcher(self._start)


class GrammarMatcher:
    def __init__(self, start: State) -> None:
        self._start = start
        self._state: State | None = None
        self._tokens: list[int] = []

    def allowed(self, kept: int, tokens: Sequence[int]) -> bytes:
        state, self._state = self._state, None
        dropped = len(self._tokens) - kept
        self._tokens[kept:] = tokens
        if state is None or (dropped and not state.go_back(dropped)):
            state, tokens = self._start.copy(), self._tokens
        if (tokens and not state.advance(tokens)) or (mask := state.mask()) is None:
            raise RequestError(f"The reply cannot go on within its grammar: {_cause(state)}.")
        self._state = state
        return mask


def _try_apart(source: str) -> None:
    in_bytes = re.sub(r"<\[\d+\]>", "<[256]>", source)  # the trial's one control token
    try:
        status = subprocess.run(
            [sys.executable, "-I", "-S", trial.__file__, _lib.__file__, str(COMPILE_SECONDS)],
            input=in_bytes.encode(),
            capture_output=True,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        ).returncode
    except OSError as error:
        raise EngineError(f"The process that tries grammars did not start: {error}.") from None
    if status > 0:
        raise EngineError("The process that tries grammars failed. Install llguidance again.")
    if status:
        excess = (
            f"over {COMPILE_SECONDS} seconds" if -status == signal.SIGALRM else "too much memory"
        )
        raise RequestError(
            f"The schema or grammar takes {excess} to compile. Nest it less, or lower its counts."
        )


def _cause(state: State) -> str:
    """Without the listing of the grammar, which is not the one that the caller wrote."""
    lines = re.split(r"\n\s*(?:\d+ \||<state>)", state.error())[0]
    cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines.split())).rstrip(".")
    return cause if len(cause) < 300 else f"{cause[:150]} ... {cause[-150:]}"
