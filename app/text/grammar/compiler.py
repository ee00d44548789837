"""llguidance, through the C interface that its wheel exports.

Its Python class holds the GIL while it indexes a vocabulary, which stops every stream for 0.6 s
at 150,000 tokens. Calls through ctypes free it.

Compiled grammars, and the matchers that follow replies through them.
"""

from __future__ import annotations

import ctypes
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

from llguidance import _lib

from ...core.concurrency import ThreadPool
from ...core.errors import EngineError, RequestError
from ..tokenizer import Tokenizer
from . import precheck

_SPECIAL = b"\xff"  # begins the bytes of a token that no text matches
# The library's own limits on a step end a reply in its middle, at about 500 optional properties.
# These leave room for any schema that compiles, and still bound an ambiguous GBNF grammar.
_STEP_LIMITS = {
    "max_items_in_row": 200_000,
    "step_lexer_fuel": 100_000_000,
    "step_max_items": 50_000_000,
    "max_lexer_states": 1_000_000,
}
_SIGNATURES = {
    "llg_new_tokenizer_v2": (c_void_p, c_void_p, c_char_p, c_size_t),
    "llg_free_tokenizer": (None, c_void_p),
    "llg_constraint_init_set_defaults": (None, c_void_p, c_void_p),
    "llg_new_matcher": (c_void_p, c_void_p, c_char_p, c_char_p),
    "llg_clone_matcher": (c_void_p, c_void_p),
    "llg_free_matcher": (None, c_void_p),
    "llg_matcher_get_error": (c_char_p, c_void_p),
    "llg_matcher_rollback": (c_int32, c_void_p, c_size_t),
    "llg_matcher_consume_tokens": (c_int32, c_void_p, c_void_p, c_size_t),
    "llg_matcher_compute_mask_into": (c_int32, c_void_p, c_void_p, c_size_t),
}
CACHED_GRAMMARS = 16
COMPILE_SECONDS = 5
_THREAD = ThreadPool("grammar compiler")


class _TokenizerInit(ctypes.Structure):
    """The library's LlgTokenizerInitV2. It starts with its size, so later versions can read it."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", ctypes.POINTER(c_uint32)),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", c_void_p),
        ("tok_eos_extra", ctypes.POINTER(c_uint32)),
        ("tok_eos_extra_count", c_uint32),
    )


class _ConstraintInit(ctypes.Structure):
    """The library's LlgConstraintInit, with its LlgParserLimits."""

    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_levels", c_uint32 * 2),
        ("capabilities", c_bool * 2),
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("others", c_uint64 * 120),  # with room for fields that later versions add
    )


class Index:
    """A vocabulary as llguidance wants it. Any way to cut a text into its tokens is allowed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise RequestError("This model has no end token, so its replies cannot be constrained.")
        special = tokenizer.vocab.control_ids | tokenizer.stop_ids
        lengths, data = (c_uint32 * len(tokenizer))(), bytearray()
        for id in range(len(tokenizer)):
            piece = tokenizer.token_bytes(id)
            if id in special or not piece or _SPECIAL in piece:
                piece = b"%b<[%d]>" % (_SPECIAL, id)
            lengths[id] = len(piece)
            data += piece
        first, *others = sorted(tokenizer.stop_ids)
        init = _TokenizerInit(
            struct_size=ctypes.sizeof(_TokenizerInit),
            vocab_size=len(tokenizer),
            tok_eos=first,
            token_lens=lengths,
            token_bytes=bytes(data),
            use_approximate_greedy_tokenize_fn=True,
            tok_eos_extra=(c_uint32 * len(others))(*others),
            tok_eos_extra_count=len(others),
        )
        error = ctypes.create_string_buffer(500)
        self._handle = _library().llg_new_tokenizer_v2(ctypes.byref(init), error, len(error))
        if not self._handle:
            raise RequestError(f"This model's replies cannot be constrained: {error.value!r}.")
        weakref.finalize(self, _library().llg_free_tokenizer, self._handle).atexit = False
        self._mask_words = -(-len(tokenizer) // 32)

    def compile(self, source: str) -> State:
        init = _ConstraintInit()
        _library().llg_constraint_init_set_defaults(settings := ctypes.byref(init), self._handle)
        for name, limit in _STEP_LIMITS.items():
            setattr(init, name, limit)
        handle = _library().llg_new_matcher(settings, b"llguidance", source.encode())
        return State(handle, self._mask_words)


class State:
    """A position in a grammar. After any failure it has an `error`, and is of no more use."""

    def __init__(self, handle: int, mask_words: int) -> None:
        self._handle, self._mask_words = handle, mask_words
        weakref.finalize(self, _library().llg_free_matcher, handle).atexit = False

    def error(self) -> str:
        error: bytes = _library().llg_matcher_get_error(self._handle) or b""
        return error.decode(errors="replace")

    def copy(self) -> State:
        return State(_library().llg_clone_matcher(self._handle), self._mask_words)

    def go_back(self, count: int) -> bool:
        return not _library().llg_matcher_rollback(self._handle, count)

    def advance(self, tokens: Sequence[int]) -> bool:
        array = (c_uint32 * len(tokens))(*tokens)
        return not _library().llg_matcher_consume_tokens(self._handle, array, len(tokens))

    def mask(self) -> bytes | None:
        mask = (c_uint32 * self._mask_words)()
        failed = _library().llg_matcher_compute_mask_into(self._handle, mask, ctypes.sizeof(mask))
        return None if failed else bytes(mask)


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(_lib.__file__)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class GrammarCompiler:
    """One thread compiles, so a crowd of new schemas takes one core and no other pool's threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._index: Index | None = None
        self._cache: dict[str, CompiledGrammar] = {}  # the latest used comes last

    async def compile(self, source: str) -> CompiledGrammar:
        if (grammar := self._cache.get(source)) is None:
            grammar = await _THREAD.run(self._compile, source)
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
            [sys.executable, "-I", "-S", precheck.__file__, _lib.__file__, str(COMPILE_SECONDS)],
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
