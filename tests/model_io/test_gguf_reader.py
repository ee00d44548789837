import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import psutil
import pytest

from layershift.model_io.gguf_reader import GGUFFile
from tests.model_io.support import read, refused
from tests.support import DATA

PARTS = [f"llama-split-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def copy(tmp_path):
    return shutil.copyfile(DATA / "llama.gguf", tmp_path / "mön modèle.gguf")


@pytest.fixture
def parts(tmp_path):
    return [shutil.copyfile(DATA / name, tmp_path / name) for name in PARTS]


@pytest.mark.parametrize(
    "path", sorted(set(DATA.glob("*.gguf")) - set(DATA.glob("*-of-*"))), ids=lambda path: path.stem
)
def test_agrees_with_the_gguf_package(path):
    expected = gguf.GGUFReader(path)
    fields = {key: field for key, field in expected.fields.items() if not key.startswith("GGUF.")}
    with GGUFFile.open(path) as file:
        assert file.metadata == {key: field.contents() for key, field in fields.items()}
        assert list(file.weights) == [tensor.name for tensor in expected.tensors]
        for tensor, weight in zip(expected.tensors, file.weights.values(), strict=True):
            assert weight.type == tensor.tensor_type.name
            assert weight.shape == tuple(tensor.shape[::-1])
            assert read(file, weight) == tensor.data.tobytes()


@pytest.mark.parametrize("name", PARTS)
def test_any_part_opens_the_whole_model(name):
    with GGUFFile.open(DATA / name) as split, GGUFFile.open(DATA / "llama.gguf") as whole:
        assert (split.path, split.architecture) == (DATA / PARTS[0], "llama")
        assert split.weights.keys() == whole.weights.keys()
        with ThreadPoolExecutor(4) as pool:
            contents = pool.map(lambda weight: read(split, weight), split.weights.values())
            assert list(contents) == [read(whole, whole.weights[key]) for key in split.weights]


def test_a_cut_fills_the_start_of_a_typed_buffer():
    with GGUFFile.open(DATA / "llama.gguf") as file:
        weight = file.weights["token_embd.weight"]
        rows = np.frombuffer(read(file, weight), np.float32).reshape(weight.shape)
        out = np.zeros((3, weight.columns), np.float32)
        file.read_into(weight.cut(5, 2), memoryview(out))
        assert (out[:2] == rows[5:7]).all() and not out[2].any()
        with pytest.raises(ValueError, match="needs"):
            file.read_into(weight, memoryview(out))


def test_tilde_spaces_and_accents(copy, monkeypatch):
    monkeypatch.setenv("HOME", str(copy.parent))
    with GGUFFile.open(f"~/{copy.name}") as file:
        assert file.path == copy


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 100), lambda path: os.utime(path, (1, 1))]
)
def test_a_file_that_changes_while_open_is_not_read(copy, change):
    with GGUFFile.open(copy) as file:
        change(copy)
        with refused(copy, "changed"):
            read(file, file.weights["output_norm.weight"])


def test_a_deleted_file_is_read_until_it_is_closed(copy):
    with GGUFFile.open(copy) as file:
        weight = file.weights["output_norm.weight"]
        before = read(file, weight)
        copy.unlink()
        assert read(file, weight) == before
    with refused("closed"):
        read(file, weight)


def test_a_missing_part_is_named_and_nothing_stays_open(parts):
    parts[2].unlink()
    with refused(parts[2], "missing"):
        GGUFFile.open(parts[0])
    assert str(parts[0]) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("stranger", [PARTS[2], "llama.gguf"])
def test_a_part_of_something_else(parts, stranger):
    shutil.copyfile(DATA / stranger, parts[1])
    with refused(parts[1], "not part 2 of 3"):
        GGUFFile.open(parts[0])


def test_a_renamed_part(parts):
    renamed = parts[1].rename(parts[1].with_name("model.gguf"))
    with refused(renamed, "one of 3 parts"):
        GGUFFile.open(renamed)


def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in ("absent", "does not exist"), ("", "directory"), ("pipe", "not a regular"):
        with refused(tmp_path / name, cause):
            GGUFFile.open(tmp_path / name)


def test_importing_is_light():
    code = (
        "import sys, layershift.model_io.gguf_reader, layershift.model_io.resolve;"
        "print(sorted({'torch', 'huggingface_hub', 'tokenizers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
