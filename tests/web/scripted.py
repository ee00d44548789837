"""A tiny model that says what a test tells it to, through the real sampler and reply parser."""

import json
from dataclasses import replace
from itertools import groupby

TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}
Call one as <tool_call>
{"name": ..., "arguments": ...}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Tromsø"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}
TOOL = {"type": "function", "function": FUNCTION}
CITIES = [{"city": "Oslo"}, {"city": "Tromsø"}]


def call(name, arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


TWO_CALLS = thought("Two cities.") + "Looking.\n" + "\n".join(call("weather", c) for c in CITIES)
TWO_CALLS_TURN = {"role": "assistant", "reasoning": "Two cities.", "content": "Looking."}


class Script:
    """Once `reply` is set, it is the only thing that the sampler may choose."""

    def __init__(self, engine):
        self.reply = None
        self.bytewise = False
        self.requests = []
        self._tokenizer, self._new_sequence = engine.tokenizer, engine.prompts.new_sequence
        engine.prompts.new_sequence = self._force

    @property
    def prompt(self):
        return self._tokenizer.decode(self.requests[-1].prompt, special=True)

    def _force(self, request):
        self.requests.append(request)
        if self.reply is None:
            return self._new_sequence(request)
        return self._new_sequence(replace(request, grammar=_Only(self._tokens())))

    def _tokens(self):
        tokenizer = self._tokenizer
        if not self.bytewise:
            return [*tokenizer.encode(self.reply, special=True), tokenizer.eos_id]
        ids = {tokenizer.piece(id): id for id in range(len(tokenizer))}
        return [*(ids[bytes([byte])] for byte in self.reply.encode()), tokenizer.eos_id]


class _Only:
    def __init__(self, tokens):
        self._tokens = tokens

    def start(self):
        return self

    def allowed(self, kept, tokens):
        token = self._tokens[min(kept + len(tokens), len(self._tokens) - 1)]
        return (1 << token).to_bytes(token // 8 + 1, "little")


async def read_events(server, route, body):
    """A stream's named events, each of which must be named for its type."""
    async with server.http.post(route, json=body | {"stream": True}) as response:
        assert response.status == 200, await response.text()
        *blocks, rest = (await response.text()).split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def outline(events):
    """The events' types, with repeats as one."""
    return [kind for kind, _ in groupby(event["type"] for event in events)]
