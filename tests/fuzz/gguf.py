"""A damaged GGUF either opens, as far as its graph and tokenizer, or gets one line that says why.

An input with the GGUF magic is a header. Any other is a list of changes to a valid file's
metadata and tensors, since few changed bytes get past the header's own checks.
"""

import copy
import math
import os
from dataclasses import replace

from tests.fuzz.runner import fuzz
from tests.support import DATA

FILE_BYTES = 4 << 20
NUMBERS = [-1, 0, 1, 2, 3, 5, 7, 16, 31, 32, 48, 64, 100, 512, 1 << 16, 1 << 31, (1 << 64) - 1]
SCALARS = [*NUMBERS, 0.0, -1.0, 0.5, 1e38, math.inf, math.nan, True, False, "", "yarn", "llama"]
VALUES = [*SCALARS, [], [[]], [[1]] * 4, *([each] * n for each in SCALARS for n in (1, 4, 6))]


def changed(file, changes):
    """Each change is four bytes: what to do, to which entry, and with which value."""
    file = copy.copy(file)
    metadata, weights = file.metadata, file.weights = dict(file.metadata), dict(file.weights)
    for action, which, choice, place in zip(*[iter(changes)] * 4, strict=False):
        entries = weights if action % 8 > 5 else metadata
        key = list(entries)[which % len(entries)]
        old = entries[key]
        if action % 8 in (0, 6):
            del entries[key]
        elif entries is weights:
            size = (1, 2, 32, 33, 64, 128)[choice % 6]
            entries[key] = replace(old, shape=(size, *old.shape[place % 4 :])[:4])
        elif isinstance(old, list) and old and action % 8 > 2:
            alike = [each for each in VALUES if type(each) is type(old[0])]  # arrays have one type
            entries[key] = new = list(old)
            new[place % len(old)] = alike[choice % len(alike)]
        else:
            entries[key] = VALUES[choice % len(VALUES)]
    return file


def load(folder):
    from layershift.core.errors import ModelError
    from layershift.model_io.gguf_reader import GGUFFile
    from layershift.models.loader import trace_model
    from layershift.text.tokenizer import Tokenizer

    paths = sorted(path for path in DATA.glob("*.gguf") if "split" not in path.name)
    valid = [GGUFFile.open(path) for path in paths]

    def use(file):
        trace_model(file).graph.footprint()
        tokenizer = Tokenizer(file.metadata)
        tokenizer.decode(tokenizer.encode("Olá <|im_end|>\n", bos=True, special=True))

    def target(data):
        try:
            if data.startswith(b"GGUF"):
                (path := folder / "model.gguf").write_bytes(data)
                os.truncate(path, FILE_BYTES)
                with GGUFFile.open(path) as file:
                    use(file)
            elif data:
                use(changed(valid[data[0] % len(valid)], data[1:25]))
        except ModelError as error:
            assert "\n" not in str(error), error

    ends = [min(weight.offset for weight in file.weights.values()) for file in valid]
    headers = [path.read_bytes()[:end] for path, end in zip(paths, ends, strict=True)]
    return target, [*headers, *(bytes([index, 1, 9, 2, 0]) for index in range(len(valid)))]


if __name__ == "__main__":
    fuzz(load, max_length=1 << 16)
