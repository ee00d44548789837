"""Fuzzes the reply parsers: `python -m tests.fuzz.replies SECONDS [SEED]`.

Replies are well-formed ones, spliced and damaged. The tests run a few seeded rounds of it.
"""

import json
import random
import re
import sys
import time

from layershift.text.dialect import Dialect
from layershift.text.formats.base import Expected
from layershift.text.replies import ReplyReader
from layershift.text.sandbox import render
from layershift.text.tools import Tools
from tests.text.families import (
    BOTH_CALLS,
    FAMILIES,
    PLAN,
    bytewise,
    outcome,
    vocabulary_with,
)

ODDITIES = [
    *'{}[]",:;\\<>\n é😀\x00',
    *("\\ud800", "\\u0041", "null", "None", "NaN", "1e999", "9" * 5000, "[" * 2000, "<bos>"),
    *('"name"', '"arguments"', '"id"', '{"arguments": "{}", "name": "plan"}', "<response>"),
]
ODD_SCHEMAS = [
    {"properties": {"city": {"$ref": "#/properties/city"}, "days": {"anyOf": [{"$ref": "#"}]}}},
    {"properties": {"city": {"type": [[]]}, "zip": {"enum": 3}, "days": 5, "note": {"anyOf": {}}}},
    {"properties": [], "additionalProperties": {"type": {}}, "$ref": 7},
]
WITNESS = "Ω"  # in no mark, so it must always come out somewhere


class Fuzzer:
    def __init__(self, name):
        self.family = FAMILIES[name]
        calls = [{"id": "a" * 9, "function": {"name": n, "arguments": a}} for n, a in BOTH_CALLS]
        self.samples = []
        for content, count in ("", 1), ("So.", 1 + self.family.several), ("So.", 0):
            message = {"role": "assistant", "content": content, "tool_calls": calls[:count]}
            message |= dict.fromkeys(("thinking", "reasoning_content"), "Hm.")
            dialect = Dialect(self.family.source, vocabulary_with("")[0])
            context = dialect.adapt({"messages": [message], "tools": None})
            text = render(self.family.source, context).removesuffix("<|im_end|>")
            self.samples.append(re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|(?s:.)", text)[3:])

    def round(self, rng):
        tokenizer = vocabulary_with(rng.choice(["", self.family.marks]))[0]
        dialect = Dialect(self.family.source, tokenizer)
        schemas = rng.choice([{}, *[{"plan": PLAN}] * 5, *({"plan": s} for s in ODD_SCHEMAS)])
        start = rng.choice(["fresh"] * 5 + ["reasoning", "answer", "text"])
        tools = Tools(schemas, parallel=rng.random() < 0.8)
        expected = Expected(tools, dialect.thinking, start, rng.random() < 0.1)
        reader = ReplyReader(tokenizer, dialect.format, expected)
        text = self._damaged(rng)
        ids = tokenizer.encode(text, special=True)
        stop = tuple(rng.sample(["So.", "\n\n", "o.<", '"x', "é😀"], rng.choice([0, 0, 0, 2])))
        options = {"ends": rng.random() < 0.7, "stop": stop}
        try:
            result = outcome(reader, ids, **options)
            assert result == outcome(reader, bytewise(tokenizer, ids), **options)
            shown = json.dumps(result, ensure_ascii=False).encode()  # so no surrogate is left
            assert b"<bos>" not in shown
            assert schemas or not result[2]
            assert result[2] or not any(each in result[1] for each in stop)
            # Ids, recipients and the names of keys are all that a well-formed call drops.
            if not stop and tools.parallel and WITNESS.encode() not in shown:
                assert WITNESS not in text or re.search('"id"|"type"|CALL_ID|to=', text)
        except Exception as error:
            error.add_note(f"{dialect.format} {expected} {options} {text!r}")
            raise

    def _damaged(self, rng):
        words = list(rng.choice(self.samples))
        for _ in range(rng.choice([0, 1, 1, 2, 3, 8])):
            at, other = rng.randrange(len(words) + 1), rng.choice(self.samples)
            begin = rng.randrange(len(other))
            oddity = rng.choice(ODDITIES if rng.random() < 0.1 else ODDITIES[:18])
            new = rng.choice([[], [oddity], other[begin : begin + rng.choice([1, 3, 40])]])
            words[at : at + rng.choice([0, 0, 1, 1, 4, 1000])] = new
        if rng.random() < 0.5:
            words.insert(rng.randrange(len(words) + 1), WITNESS)
        return "".join(words)


def main(seconds, seed=None):
    rng, fuzzers = random.Random(seed), [Fuzzer(name) for name in FAMILIES]
    end, rounds = time.monotonic() + float(seconds), 0
    while time.monotonic() < end:
        rng.choice(fuzzers).round(rng)
        rounds += 1
    print(f"{rounds} replies, no fault")


if __name__ == "__main__":
    main(*sys.argv[1:])
