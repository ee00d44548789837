import random
import struct

import pytest
from gguf import GGUFValueType as Kind
from hypothesis import given
from hypothesis import strategies as st

from layershift.core.errors import ModelError
from layershift.model_io import gguf_reader
from layershift.model_io.gguf_reader import GGUFFile
from tests.model_io.support import (
    array,
    entry,
    gguf_bytes,
    read,
    refused,
    string,
    tensor,
    text_entry,
)


def with_array(payload):
    return gguf_bytes([entry("a", Kind.ARRAY, payload)])


def with_alignment(value):
    return gguf_bytes([entry("general.alignment", Kind.UINT32, struct.pack("<I", value))])


VALID = gguf_bytes(
    [
        entry("tokens", Kind.ARRAY, array(Kind.STRING, 2, string("a") + string("bc"))),
        entry("scores", Kind.ARRAY, array(Kind.FLOAT32, 2, bytes(8))),
        entry("general.alignment", Kind.UINT32, struct.pack("<I", 32)),
    ],
    [tensor("norm"), tensor("matrix", (32, 2), type=8, offset=32)],
    data=100,
)

BAD_FILES = [
    ("is empty", b""),
    ("inside its header", VALID[:100]),
    (f"{len(VALID) - 1} of {len(VALID)} bytes", VALID[:-1]),
    ("LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"),
    ("HTML page", b"\xef\xbb\xbf\n<!DOCTYPE html><html>"),
    ("safetensors file", struct.pack("<Q", 80) + b'{"a":'),
    ("zip archive", b"PK\x03\x04 and more"),
    ("compressed archive", b"\x1f\x8b\x08\x00"),
    ("old GGML", b"tjgg\x03\x00\x00\x00"),
    ("is JSON", b'{"error": "Not found"}'),
    ("zeros", bytes(1000)),
    ("not a GGUF", b"Entry not found\n"),
    ("big-endian", gguf_bytes(version=3 << 24)),
    ("version 1", gguf_bytes(version=1)),
    ("version 4", gguf_bytes(version=4)),
    ("vision projector", gguf_bytes(architecture="clip")),
    ("LoRA", gguf_bytes([text_entry("general.type", "adapter")])),
    ("imatrix", gguf_bytes([text_entry("general.type", "imatrix")], architecture=None)),
    ("no architecture", gguf_bytes(architecture=None)),
    ("type Q4_0_4_4. Use a file made of these: BF16", gguf_bytes([], [tensor(type=31)])),
    ("type 999", gguf_bytes([], [tensor(type=999)])),
    ("tensors and", b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0)),
    ("claims more", gguf_bytes([entry("a", Kind.STRING, struct.pack("<Q", 1 << 60))])),
    ("claims more", with_array(array(Kind.UINT8, 1 << 60))),
    ("inside its header", with_array(array(Kind.FLOAT64, 1 << 20))),
    ("nests arrays", with_array(array(Kind.ARRAY, 1) * 2000)),
    ("unknown type 77", gguf_bytes([entry("a", 77, b"")])),
    ("key 'a' appears twice", gguf_bytes([text_entry("a", "b")] * 2)),
    ("tensor 'w' appears twice", gguf_bytes([], [tensor(), tensor(offset=32)], 64)),
    ("power of two", with_alignment(0)),
    ("power of two", with_alignment(48)),
    ("5 dimensions", gguf_bytes([], [tensor(dims=(1,) * 5)], 32)),
    ("dimension of zero", gguf_bytes([], [tensor(dims=(8, 0))], 32)),
    ("block of 32", gguf_bytes([], [tensor(dims=(16, 2), type=8)], 64)),
    ("not aligned", gguf_bytes([], [tensor(offset=4)], 64)),
    ("overlap", gguf_bytes([], [tensor("a", (16,)), tensor("b", offset=32)], 64)),
    ("truncated", gguf_bytes([], [tensor(dims=(1 << 62, 1 << 62))], 64)),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("header") / "model.gguf"


@pytest.mark.parametrize(("cause", "content"), BAD_FILES, ids=[cause for cause, _ in BAD_FILES])
def test_a_bad_file_gets_one_line(path, cause, content):
    path.write_bytes(content)
    with refused(path, cause):
        GGUFFile.open(path)


def test_every_truncation_is_reported_as_such(path):
    for length in range(1, len(VALID)):
        path.write_bytes(VALID[:length])
        with refused("truncated"):
            GGUFFile.open(path)


def test_a_mutated_file_is_refused_or_readable(path):
    rng, opened = random.Random(0), 0
    for _ in range(2000):
        content = bytearray(VALID)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(content))] = rng.choice(
                [0, 1, 9, 10, 255, rng.randrange(256)]
            )
        path.write_bytes(content)
        try:
            file = GGUFFile.open(path)
        except ModelError as error:
            assert "\n" not in str(error)
            continue
        with file:
            opened += 1
            for weight in file.weights.values():
                assert read(file, weight) == content[weight.offset :][: weight.nbytes]
    assert 200 < opened < 1800


@given(st.lists(st.text()), st.lists(st.integers(-(2**63), 2**63 - 1)), st.integers(1, 64))
def test_values_survive_wherever_the_window_ends(path, texts, numbers, window):
    strings = array(Kind.STRING, len(texts), b"".join(map(string, texts)))
    integers = array(Kind.INT64, len(numbers), struct.pack(f"<{len(numbers)}q", *numbers))
    path.write_bytes(with_array(array(Kind.ARRAY, 2, strings + integers)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf_reader, "WINDOW_BYTES", window)
        with GGUFFile.open(path) as file:
            assert file.metadata["a"] == [texts, numbers]


def test_a_token_of_broken_utf8_keeps_its_place(path):
    path.write_bytes(with_array(array(Kind.STRING, 2, string(b"\xff") + string("é"))))
    with GGUFFile.open(path) as file:
        assert file.metadata["a"] == ["\ufffd", "é"]
