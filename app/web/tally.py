"""One sequence's tokens and times, on their way to the log line and the metrics."""

import time

from ..core.request import Chunk, Request
from .traffic import Visit


class Tally:
    def __init__(self, visit: Visit, request: Request) -> None:
        self._visit, self._meters = visit, visit.traffic.meters
        self._prompt_tokens = len(request.prompt)
        self._is_echo = request.echo  # the first chunk is then the prompt
        self._generated = 0
        self._latest: float | None = None

    def count(self, chunk: Chunk) -> None:
        if self._is_echo and not chunk.usage:
            self._is_echo = False
            return
        visit, meters, now = self._visit, self._meters, time.perf_counter()
        if self._latest is None:
            meters.first_token.observe(now - visit.started)
            meters.prompt_tokens.inc(self._prompt_tokens)
            visit.first_token = visit.first_token or now - visit.started
            visit.prompt_tokens += self._prompt_tokens
        else:
            meters.inter_token.observe(now - self._latest)
        self._latest = now
        new = chunk.usage.completion_tokens - self._generated if chunk.usage else len(chunk.tokens)
        self._generated += new
        meters.completion_tokens.inc(new)
        visit.completion_tokens += new
        if chunk.usage:
            meters.cached_tokens.inc(chunk.usage.cached_tokens)
            visit.cached_tokens += chunk.usage.cached_tokens
