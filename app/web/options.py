"""The fields that shape a reply, alike on every route, and the `Request` that they make."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Literal, Self

import msgspec

from ..core.errors import RequestError
from ..core.request import Request, Sampling
from .wire import Json, parse

SAMPLING_FIELDS = tuple(field.name for field in fields(Sampling))
BANNED = -1e9  # a bias that no logit makes up for

# Fields that would change the reply and that nothing here acts on, each with the values that ask
# for nothing: many clients send those unprompted.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "response_format": ({}, {"type": "text"}),
    "grammar": ("",),
    "json_schema": (),
    "suffix": ("",),
    "best_of": (1,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "n_probs": (0,),
    "lora": ([],),
    "mirostat": (0,),
    "typical_p": (1,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "top_n_sigma": (-1, 0),
}

# Other servers' names for our fields. Ours wins where both are sent.
SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
}


def template_variables(given: Json, reasoning_effort: str | None) -> Json:
    return ({"reasoning_effort": reasoning_effort} if reasoning_effort else {}) | given


class Options(msgspec.Struct, kw_only=True):
    """A sampling field that is None takes the server's default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | list[tuple[int, float | Literal[False]]] | None = None
    seed: int | None = None
    max_tokens: int = -1  # until the context is full
    stop: str | list[str] = []
    ignore_eos: bool = False
    cache_prompt: bool = True
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None

    @classmethod
    def read(cls, sent: Json) -> Self:
        for name, harmless in UNSUPPORTED.items():
            if name in sent and sent[name] not in harmless:
                raise RequestError(f"This server does not support `{name}`. Leave it out.")
        renamed = {ours: sent[theirs] for theirs, ours in SYNONYMS.items() if theirs in sent}
        return parse(renamed | sent, cls)

    @property
    def template_variables(self) -> Json:
        return template_variables(self.chat_template_kwargs, self.reasoning_effort)

    def request(
        self,
        prompt: Sequence[int],
        defaults: Sampling,
        logprobs: int | None = None,
        echo: bool = False,
    ) -> Request:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            prompt=tuple(prompt),
            sampling=self._sampling(defaults),
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            stop=tuple(filter(None, stops)),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            echo=echo,
            cache_prompt=self.cache_prompt,
        )

    def _sampling(self, defaults: Sampling) -> Sampling:
        given: dict[str, Any] = {
            name: value for name in SAMPLING_FIELDS if (value := getattr(self, name)) is not None
        }
        if isinstance(self.logit_bias, list):  # llama-server's form, where false bans a token
            given["logit_bias"] = {
                token: BANNED if bias is False else bias for token, bias in self.logit_bias
            }
        return replace(defaults, **given)
