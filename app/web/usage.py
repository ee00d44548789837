"""What a reply cost: OpenAI's `usage` and llama-server's `timings`."""

from collections.abc import Sequence

from ..core.request import Usage
from .wire import Json


def total(usages: Sequence[Usage], choices_per_prompt: int) -> Usage:
    """Of replies that ran side by side. A prompt counts once, however many choices it has."""
    prompts = usages[::choices_per_prompt]
    return Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in prompts),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        cached_tokens=sum(usage.cached_tokens for usage in prompts),
        prompt_ms=max(usage.prompt_ms for usage in usages),
        completion_ms=max(usage.completion_ms for usage in usages),
        reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
        guessed_tokens=sum(usage.guessed_tokens for usage in usages),
        accepted_tokens=sum(usage.accepted_tokens for usage in usages),
    )


def counts(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def timings(usage: Usage) -> Json:
    computed = usage.prompt_tokens - usage.cached_tokens
    guesses = {"draft_n": usage.guessed_tokens, "draft_n_accepted": usage.accepted_tokens}
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **_speed("prompt", computed, usage.prompt_ms),
        "predicted_n": usage.completion_tokens,
        # The first token comes out of the prompt's time.
        **_speed("predicted", usage.completion_tokens - 1, usage.completion_ms),
        **(guesses if usage.guessed_tokens else {}),
    }


def _speed(phase: str, tokens: int, ms: float) -> Json:
    measured = tokens > 0 and ms > 0
    return {
        f"{phase}_ms": ms,
        f"{phase}_per_token_ms": ms / tokens if measured else 0.0,
        f"{phase}_per_second": 1000 * tokens / ms if measured else 0.0,
    }
