"""What the server counts as it works. `metrics.py` serves it."""

import asyncio
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Histogram

LAG_SECONDS = 0.05  # between samples
_SHORT = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_LONG = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Meters:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"layershift_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            name = f"layershift_{name}_seconds"
            return Histogram(name, meaning, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were reused.")
        self.completion_tokens = counter("completion_tokens", "Tokens generated.")
        self.first_token = seconds("first_token", "From a request to its first token.", _LONG)
        self.inter_token = seconds("inter_token", "From a token to the next.", _SHORT)
        self._lag = seconds("event_loop_lag", "How late a timer fires, while serving.", _SHORT)
        self._is_sampling = False

    def sample_lag(self, is_busy: Callable[[], bool]) -> None:
        """For as long as `is_busy`, so that an idle server has no timer."""
        loop = asyncio.get_running_loop()

        def wait() -> None:
            loop.call_later(LAG_SECONDS, sample, time.perf_counter() + LAG_SECONDS)

        def sample(due: float) -> None:
            self._lag.observe(max(0, time.perf_counter() - due))
            self._is_sampling = is_busy()
            if self._is_sampling:
                wait()

        if not self._is_sampling:
            self._is_sampling = True
            wait()
