"""The fields that shape a reply, alike on every route, and the `Request` that they make."""

from dataclasses import fields, replace
from typing import Any, Literal

from ..core.request import Prompt, Request, Sampling
from .bodies import Fields
from .keys import CALLER

SAMPLING_FIELDS = tuple(field.name for field in fields(Sampling))
BANNED = -1e9  # a bias that no logit makes up for

# Fields that would change the reply, so that a route which lacks one refuses it. Each has the
# values that ask for nothing: many clients send those unprompted.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "tools": ([],),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "response_format": ({}, {"type": "text"}),
    "grammar": ("",),
    "json_schema": (),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": ("",),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "regex": (),
    "ebnf": (),
    "bad_words": ([],),
    "banned_strings": ([],),
    "allowed_token_ids": (),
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

SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "safety_identifier": "user",
}


class Options(Fields, kw_only=True):
    """A sampling field that is left out takes the server's default."""

    unsupported = UNSUPPORTED
    synonyms = SYNONYMS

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
    cache_salt: str = ""
    user: str | int | dict[str, Any] = ""  # some gateways send a number or an object

    def request(
        self,
        prompt: Prompt,
        defaults: Sampling,
        logprobs: int | None = None,
        echo: bool = False,
    ) -> Request:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            prompt=prompt.tokens,
            sampling=self._sampling(defaults),
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            stop=tuple(filter(None, stops)),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            echo=echo,
            cache_prompt=self.cache_prompt,
            cache_salt=CALLER.get().cache_salt(self._end_user(), self.cache_salt),
            grammar=prompt.grammar,
            reader=prompt.reader,
        )

    def _end_user(self) -> str:
        return str(self.user)

    def _sampling(self, defaults: Sampling) -> Sampling:
        given: dict[str, Any] = {
            name: value for name in SAMPLING_FIELDS if (value := getattr(self, name)) is not None
        }
        if isinstance(self.logit_bias, list):  # llama-server's form, where false bans a token
            given["logit_bias"] = {
                token: BANNED if bias is False else bias for token, bias in self.logit_bias
            }
        return replace(defaults, **given)
