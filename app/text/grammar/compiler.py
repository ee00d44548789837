"""Grammar compilation with llguidance, and the matchers that give each reply its token masks."""

from __future__ import annotations

import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...core.concurrency import ThreadPool
from ...core.errors import EngineError, RequestError
from ..tokenizer import Tokenizer
from . import precheck

CACHED_GRAMMARS = 16
_COMPILE_SECONDS = 5

_SPECIAL_PREFIX = b"\xff"  # tells llguidance that no text matches this token
_MAX_TOKEN_BYTES = 1000  # llguidance's trie panics at a token of over 1 KiB
# llguidance's default limits on a step end a reply midway, at about 500 optional properties.
# These leave room for any schema that compiles, and still bound an ambiguous GBNF grammar.
_LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    step_lexer_fuel=100_000_000,
    step_max_items=50_000_000,
    max_lexer_states=1_000_000,
)
_THREAD = ThreadPool("grammar compiler")


class GrammarCompiler:
    """Compiles one model's grammars. Owns the vocabulary's index and an LRU cache of grammars.

    One thread compiles, so a burst of new schemas takes one core and no other pool's threads.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._index: LLTokenizer | None = None
        self._cache: dict[str, CompiledGrammar] = {}  # the most recently used comes last

    def index_vocabulary(self) -> None:
        """Build llguidance's token trie now, and not at the first grammar.

        This holds the GIL for about 0.6 s at 150,000 tokens, so call it before any reply streams.
        """
        with suppress(RequestError):  # only a request with a grammar should fail
            self._get_index()

    async def compile(self, source: str) -> CompiledGrammar:
        if (grammar := self._cache.get(source)) is None:
            grammar = await _THREAD.run(self._compile, source)
        self._cache.pop(source, None)
        self._cache[source] = grammar
        if len(self._cache) > CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        return grammar

    def _compile(self, source: str) -> CompiledGrammar:
        if grammar := self._cache.get(source):  # the same source was ahead in the queue
            return grammar
        _precheck(source)
        new_matcher = partial(LLMatcher, self._get_index(), source, log_level=0, limits=_LIMITS)
        matcher = new_matcher()
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"The schema or grammar cannot be enforced: {_cause(matcher)}.")
        return CompiledGrammar(new_matcher)

    def _get_index(self) -> LLTokenizer:
        self._index = self._index or _build_index(self._tokenizer)
        return self._index


class CompiledGrammar:
    """A grammar that is known to compile. Each reply builds its own `LLMatcher` from it.

    `LLMatcher.deep_copy` would be quicker, but its copies share one lexer behind a lock. A reply
    would then wait for another's slow mask with the GIL held, which stalls every stream.
    """

    def __init__(self, new_matcher: Callable[[], LLMatcher]) -> None:
        self._new_matcher = new_matcher

    def start(self) -> GrammarMatcher:
        return GrammarMatcher(self._new_matcher)


class GrammarMatcher:
    """The `Matcher` of one reply. It keeps the reply's tokens, to replay them after an error.

    llguidance releases the GIL to build a matcher and to compute a mask, but not to consume a
    token. That takes 0.1 ms as a rule, and 5 ms in an object with 700 optional properties.
    """

    def __init__(self, new_matcher: Callable[[], LLMatcher]) -> None:
        self._new_matcher = new_matcher
        self._matcher: LLMatcher | None = None  # dropped at an error, which it never leaves
        self._tokens: list[int] = []

    def allowed(self, kept: int, tokens: Sequence[int]) -> bytes:
        matcher, self._matcher = self._matcher, None
        dropped = len(self._tokens) - kept
        self._tokens[kept:] = tokens
        if matcher is None or (dropped and not matcher.rollback(dropped)):
            matcher, tokens = self._new_matcher(), self._tokens
        if tokens:
            matcher.consume_tokens(list(tokens))
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"The reply cannot go on within its grammar: {_cause(matcher)}.")
        self._matcher = matcher
        return mask


class _TokenBytes:
    """A vocabulary in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        special = tokenizer.vocab.special_ids | tokenizer.stop_ids
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [tokenizer.token_bytes(id) for id in range(len(tokenizer))]
        for id, piece in enumerate(self.tokens):
            if id in special or not 0 < len(piece) <= _MAX_TOKEN_BYTES or _SPECIAL_PREFIX in piece:
                self.tokens[id] = b"%b<[%d]>" % (_SPECIAL_PREFIX, id)

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenizes only to force tokens, and `Lark.source` turns that off


def _build_index(tokenizer: Tokenizer) -> LLTokenizer:
    if not tokenizer.stop_ids:
        raise RequestError("This model has no end token, so its replies cannot be constrained.")
    wrapper = TokenizerWrapper(_TokenBytes(tokenizer))
    try:
        return LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids))
    except ValueError as error:
        raise RequestError(f"This model's replies cannot be constrained: {error}.") from None


def _precheck(source: str) -> None:
    """Compile the grammar in a child process first, and refuse it if that kills the child."""
    in_bytes = re.sub(r"<\[\d+\]>", "<[256]>", source)  # a special token that the child has
    try:
        status = subprocess.run(
            [sys.executable, "-P", precheck.__file__, str(_COMPILE_SECONDS)],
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
            f"over {_COMPILE_SECONDS} seconds" if -status == signal.SIGALRM else "too much memory"
        )
        raise RequestError(
            f"The schema or grammar takes {excess} to compile. Nest it less, or lower its counts."
        )


def _cause(matcher: LLMatcher) -> str:
    """The matcher's error, without its listing of a grammar that the caller did not write."""
    lines = re.split(r"\n\s*(?:\d+ \||<state>)", matcher.get_error())[0]
    cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines.split())).rstrip(".")
    return cause if len(cause) < 300 else f"{cause[:150]} ... {cause[-150:]}"
