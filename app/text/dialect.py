"""What a chat template tells of its model, and conversations changed to suit it."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from .formats.base import Format, Start, Thinking
from .formats.gemma import Gemma
from .formats.harmony import Harmony
from .formats.json_calls import Granite, Hermes, Listed, Llama
from .formats.mistral import MistralListed, MistralNamed
from .formats.tagged import Dsml, Laguna, QwenXml
from .messages import Json
from .repairs import REPAIRS, Repair, one_system_message, system_as_user, translation_parts
from .tokenizer import Tokenizer

INSTRUCTION = """You can call these functions, each described in JSON:
{tools}

To call one, answer in this form, once for each call, and then wait for the results:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If no function is needed, answer in words."""

_THINKING = (
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("Here is my thought process:", "Here is my response:"),
    Thinking(wrapper=("<response>", "</response>")),
    Thinking(),
)
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Capabilities(NamedTuple):
    """What of a conversation a template writes into the prompt. `probes.py` finds that out."""

    shows_system: bool
    shows_later_system: bool  # one that is not the first message
    shows_developer: bool
    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    writes_format: bool  # the parser that its marks suggest can read its calls


class Dialect:
    def __init__(self, source: str, tokenizer: Tokenizer, capabilities: Capabilities) -> None:
        own, self._can = format_of(source), capabilities
        self._offers_tools = capabilities.writes_format and capabilities.shows_tools
        self.format = own if own and self._offers_tools else Hermes()  # as the instruction asks
        self.efforts = [effort for effort in EFFORTS if _quotes(source, effort)]
        self.knows_developer = _quotes(source, "developer") and capabilities.shows_developer
        self.repairs: list[Repair] = [self.known_effort, *REPAIRS]
        if "source_lang_code" in source:
            self.repairs.append(translation_parts)
        self.thinking = next((form for form in _THINKING if _shows(source, form)), None)
        if not self.thinking and "</think>" in tokenizer._vocabulary.ids:
            self.thinking = Thinking()

    def adapt(self, context: Json) -> Json:
        """Write into the messages whatever the template would not show."""
        if not self._can.shows_system:
            context = system_as_user(context)
        elif not self._can.shows_later_system:
            context = one_system_message(context)
        if (effort := context.get("reasoning_effort")) in EFFORTS[
            -2:
        ] and effort not in self.efforts:
            # Few models were trained on these two, and a template may print them unchecked.
            higher = [each for each in self.efforts if each in EFFORTS[-2:]]
            context = context | {"reasoning_effort": higher[0] if higher else "high"}
        messages, tools = context["messages"], context["tools"]
        is_generic = not self._offers_tools and (tools or not self._can.shows_calls)
        if isinstance(self.format, Hermes | Listed) and (is_generic or not self._can.shows_calls):
            messages = [_with_calls_as_text(message, self.format) for message in messages]
        if is_generic or not self._can.shows_results:
            messages = _with_results_as_text(messages)
        if is_generic and tools:
            messages, tools = _with_instruction(messages, tools), None
        if not self.format.several:
            messages = _with_one_call_each(messages)
        return context | {"messages": self.format.for_template(messages), "tools": tools}

    def known_effort(self, context: Json) -> Json:
        """A repair: the nearest effort that the template names, or else its default."""
        effort = context.get("reasoning_effort")
        if effort is None or effort in self.efforts:
            return context
        if effort not in EFFORTS or not self.efforts:
            return {name: value for name, value in context.items() if name != "reasoning_effort"}
        rank = EFFORTS.index
        nearest = min(reversed(self.efforts), key=lambda each: abs(rank(each) - rank(effort)))
        return context | {"reasoning_effort": nearest}

    def start_after(self, prompt: str, begun: str | None) -> Start:
        """`begun` is the text of the message that the reply continues, if it does."""
        thinking = self.thinking or Thinking()
        if begun is not None:
            is_open = begun.lstrip().startswith(thinking.opener) and thinking.closer not in begun
            return "reasoning" if is_open else "text"
        end = prompt[-200:].rstrip()
        if end.endswith(thinking.opener):
            return "reasoning"
        return "answer" if end.endswith(thinking.closer) else "fresh"


def format_of(source: str) -> Format | None:
    """The format that the marks in its text suggest."""

    def has(*marks: str) -> bool:
        return all(mark in source for mark in marks)

    if has("<|channel|>", "<|message|>"):
        return Harmony()
    if has("｜DSML｜", "invoke name="):
        return Dsml("function_calls" if has("function_calls>") else "tool_calls")
    if has("<|tool_call>", "call:"):
        return Gemma()
    if has("<tool_call>", "<function=", "<parameter="):
        return QwenXml()
    if has("<tool_call>", "<arg_key>"):
        return Laguna("\n" if re.search(r"</arg_key>(\\n|\n)", source) else "")
    if has("[TOOL_CALLS]"):
        return MistralNamed(has("[CALL_ID]")) if has("[ARGS]") else MistralListed()
    if has("<tool_call>"):
        return Hermes()
    if has("<|tool_call|>", "<|start_of_role|>"):
        return Granite()
    if has("ipython", '"parameters": '):
        return Llama()
    return None


def _quotes(source: str, word: str) -> bool:
    return re.search(f"""['"]{word}['"]""", source) is not None


def _shows(source: str, thinking: Thinking) -> bool:
    return all(mark in source for mark in (thinking.closer, *(thinking.wrapper or ())))


def _with_calls_as_text(message: Json, format: Hermes | Listed) -> Json:
    if "tool_calls" not in message:
        return message
    content = "\n".join(filter(None, [message["content"], format.write(message["tool_calls"])]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": content
    }


def _with_results_as_text(messages: list[Json]) -> list[Json]:
    """Results become one turn of the user's, as many templates want the roles to alternate."""
    changed: list[Json] = []
    turn: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            turn.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if turn and message["role"] == "user":
            message = message | {"content": "\n".join([*turn, message["content"]])}
        elif turn:
            changed.append({"role": "user", "content": "\n".join(turn)})
        changed.append(message)
        turn = []
    return [*changed, {"role": "user", "content": "\n".join(turn)}] if turn else changed


def _with_instruction(messages: list[Json], tools: list[Json]) -> list[Json]:
    """In the first message, since not every template takes a system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    texts = [INSTRUCTION.format(tools=listed), messages[0]["content"]]
    if messages[0]["role"] == "assistant":
        return [{"role": "user", "content": texts[0]}, *messages]
    content = "\n\n".join(texts if messages[0]["role"] == "user" else reversed(texts))
    return [messages[0] | {"content": content}, *messages[1:]]


def _with_one_call_each(messages: list[Json]) -> list[Json]:
    """A message of several calls becomes several messages, each followed by its result."""
    changed: list[Json] = []
    at = 0
    while at < len(messages):
        message, calls = messages[at], messages[at].get("tool_calls", ())
        end = at = at + 1
        if len(calls) < 2:
            changed.append(message)
            continue
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        order = {str(call.get("id")): index for index, call in enumerate(calls)}
        results = sorted(messages[at:end], key=lambda m: order.get(m.get("tool_call_id", ""), 0))
        for index, call in enumerate(calls):
            changed += [message | {"tool_calls": [call]}, *results[index : index + 1]]
            message = {"role": "assistant", "content": ""}
        changed += results[len(calls) :]
        at = end
    return changed
