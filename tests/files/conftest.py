import shutil

import pytest

from layershift.files.gguf_file import GGUFFile
from layershift.models.checkpoints import convert


@pytest.fixture(scope="session")
def saved_checkpoint(tmp_path_factory):
    from tests.files.tiny import save_checkpoint

    folder = tmp_path_factory.mktemp("checkpoint")
    save_checkpoint(folder)
    return folder


@pytest.fixture
def checkpoint(saved_checkpoint, tmp_path):
    """A tiny Llama's folder, which the test may change."""
    return shutil.copytree(saved_checkpoint, tmp_path / "tiny")


@pytest.fixture
def converted(tmp_path):
    """Converts a folder and opens the result."""
    files = []

    def run(folder, type="f16"):
        output = tmp_path / "out" / f"{len(files)}.gguf"
        convert(str(folder), output, type)
        files.append(GGUFFile.open(output))
        return files[-1]

    yield run
    for file in files:
        file.close()
