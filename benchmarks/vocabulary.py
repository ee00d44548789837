"""Time the loading of large vocabularies, and encoding and decoding with them.

python -m benchmarks.vocabulary [MODEL.gguf ...]

Without arguments it makes three vocabularies of 250,000 tokens, one of each kind.
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
from tokenizers.pre_tokenizers import ByteLevel

from layershift.text.tokenizer import Detokenizer, Tokenizer

TOKENS = 250_000
LETTERS = "etaoinshrdlucmfwypvbgkqjxz"
PROSE = "The 3 quick foxes weren't jumping over São Paulo's lazy dogs.\n" * 16_000


def grow(alphabet: list[str], space: str) -> tuple[list[str], list[str]]:
    """Tokens of real lengths, and a merge for each."""
    choose = random.Random(0)
    known, merges, words = dict.fromkeys(alphabet), [], [space, *LETTERS]
    while len(known) < TOKENS:
        left = choose.choice(words)
        right = words[1 + int((len(words) - 1) * choose.random() ** 12)]
        if space not in right and len(left + right) <= 12 and left + right not in known:
            known[left + right] = None
            words.append(left + right)
            merges.append(f"{left} {right}")
    return list(known), merges


def write_vocabulary(path: Path, kind: str) -> Path:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(kind)
    if kind == "gpt2":
        tokens, merges = grow(sorted(ByteLevel.alphabet()), "Ġ")
        writer.add_tokenizer_pre("qwen35")
        writer.add_token_types([1] * TOKENS)
    else:
        tokens, merges = grow([*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS], "▁")
        writer.add_token_types([6] * 256 + [1] * (TOKENS - 256))
        writer.add_token_scores([-float(id) for id in range(TOKENS)])
    if kind == "gemma4":  # it lists every way to cut a token: about two merges a token
        known = set(tokens)
        cuts = [(token[:at], token[at:]) for token in tokens for at in range(1, len(token))]
        merges = [f"{left} {right}" for left, right in cuts if left in known and right in known]
    writer.add_token_list(tokens)
    if kind != "llama":
        writer.add_token_merges(merges)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def seconds(work: Callable[[], object]) -> float:
    """The best of three, in processor time, which other programs disturb the least."""
    times = []
    for _ in range(3):
        start = time.process_time()
        result = work()  # kept, so that freeing it is not timed
        times.append(time.process_time() - start)
        del result
    return min(times)


def report(path: Path) -> None:
    load = seconds(lambda: Tokenizer.from_gguf(path))
    tokenizer = Tokenizer.from_gguf(path)
    prose = seconds(lambda: tokenizer.encode(PROSE))
    word = seconds(lambda: tokenizer.encode("eat" * 333_333))
    ids, push = tokenizer.encode(PROSE), Detokenizer(tokenizer).push
    each = seconds(lambda: [push(id) for id in ids]) / len(ids)
    print(
        f"{path.name}: {len(tokenizer):,} tokens load in {load:.2f} s; 1 MB of prose encodes in "
        f"{prose:.2f} s, a word of 1 MB in {word:.2f} s; a token decodes in {each * 1e6:.1f} µs"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        kinds = ("gpt2", "llama", "gemma4")
        made = (write_vocabulary(Path(folder, f"{kind}.gguf"), kind) for kind in kinds)
        for path in [Path(name) for name in sys.argv[1:]] or made:
            report(path)


if __name__ == "__main__":
    main()
