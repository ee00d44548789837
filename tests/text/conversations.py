"""Ordinary conversations, as clients send them. Each of their texts starts with "zz"."""

import json

STRING = {"type": "string"}
SCHEMAS = {
    "plain": {"type": "object", "properties": {"city": STRING | {"description": "A."}}},
    "undescribed": {"type": "object", "properties": {"city": STRING}, "required": ["city"]},
    "empty": {"type": "object"},
    "unions": {
        "type": "object",
        "properties": {
            "city": {"type": ["string", "null"]},
            "days": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            "mode": {"oneOf": [{"const": "a"}, STRING]},
            "unit": {"enum": [1, "km", None]},
            "free": {},
            "open": True,
        },
    },
    "nested": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "city": {"$ref": "#/$defs/place"},
            "any": {"type": "array"},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}},
            "pair": {"type": "array", "items": [STRING, {"type": "number"}]},
            "tags": {"type": "object", "additionalProperties": STRING},
            "more": {"type": "object", "additionalProperties": True},
            "type": {"type": "object", "properties": {"items": {"type": "array", "items": STRING}}},
        },
        "$defs": {"place": {"type": "object", "properties": {"near": {"$ref": "#/$defs/place"}}}},
    },
}


def say(role, number=0):
    return {"role": role, "content": f"zz{role}{number}"}


def tools(schema="plain"):
    function = {"name": "zzfind", "description": "Finds.", "parameters": SCHEMAS[schema]}
    return [{"type": "function", "function": function}]


def calling(*numbers, content=None):
    calls = [{"name": "zzfind", "arguments": json.dumps({"city": f"zzcity{n}"})} for n in numbers]
    listed = [
        {"id": f"abcdefgh{n}", "type": "function", "function": call}
        for n, call in zip(numbers, calls, strict=True)
    ]
    results = [say("tool", n) | {"tool_call_id": f"abcdefgh{n}"} for n in numbers]
    return [{"role": "assistant", "content": content, "tool_calls": listed}, *results]


SYSTEM, DEVELOPER, USER, ANSWER = map(say, ("system", "developer", "user", "assistant"))
NEXT = say("user", 1)
CONVERSATIONS = {
    "question": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "developer": {"messages": [DEVELOPER, USER]},
    "system and developer": {"messages": [SYSTEM, DEVELOPER, USER]},
    "two turns": {"messages": [SYSTEM, USER, ANSWER, NEXT]},
    "reasoning": {"messages": [USER, ANSWER | {"reasoning_content": "Hm."}, NEXT]},
    "late system": {"messages": [SYSTEM, USER, ANSWER, say("system", 1), NEXT]},
    "two questions": {"messages": [USER, NEXT]},
    "greeting": {"messages": [SYSTEM, ANSWER, USER]},
    "empty answer": {"messages": [USER, {"role": "assistant", "content": ""}, NEXT]},
    "system alone": {"messages": [SYSTEM]},
    "call": {"messages": [SYSTEM, USER, *calling(1)], "tools": tools()},
    "two calls": {"messages": [USER, *calling(1, 2, content="Wait.")], "tools": tools()},
    "calls in turn": {"messages": [USER, *calling(1), *calling(2), ANSWER, NEXT], "tools": tools()},
    "text after a result": {"messages": [SYSTEM, USER, *calling(1), NEXT], "tools": tools()},
    "call without tools": {"messages": [USER, *calling(1), ANSWER, NEXT]},
    **{f"{name} schema": {"messages": [USER], "tools": tools(name)} for name in SCHEMAS},
    **{
        f"{effort} effort": {
            "messages": [USER],
            "chat_template_kwargs": {"reasoning_effort": effort},
        }
        for effort in ("minimal", "high", "xhigh")
    },
    "no thinking": {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
}
