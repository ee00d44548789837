"""GGUF files built byte by byte, so that any field can be wrong."""

import struct
from functools import partial

from gguf import GGUFValueType as Kind

from layershift.core.errors import ModelError
from tests.support import one_line


def string(text):
    raw = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(raw)) + raw


def entry(key, kind, payload):
    return string(key) + struct.pack("<I", kind) + payload


def text_entry(key, text):
    return entry(key, Kind.STRING, string(text))


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def tensor(name="w", dims=(8,), type=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type, offset)


def gguf_bytes(entries=(), tensors=(), data=0, version=3, architecture="llama"):
    if architecture:
        entries = [text_entry("general.architecture", architecture), *entries]
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(entries))
    header += b"".join([*entries, *tensors])
    return header + bytes(-len(header) % 32 + data)


refused = partial(one_line, ModelError)


def read(file, weight):
    out = bytearray(weight.nbytes)
    file.read_into(weight, memoryview(out))
    return bytes(out)
