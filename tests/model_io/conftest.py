import shutil
import socket

import pytest
from huggingface_hub import constants

from layershift.model_io.gguf_reader import GGUFFile
from layershift.model_io.resolve import convert
from tests.model_io.stand_in import StandInHub


@pytest.fixture(scope="session")
def saved_checkpoint(tmp_path_factory):
    from tests.model_io.tiny import save_checkpoint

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in that this process and its children take for the hub."""
    server = StandInHub()
    connect = socket.create_connection

    def only_the_stand_in(address, *args, **kwargs):
        if address != server.server_address:
            pytest.fail(f"A request for {address} missed the stand-in")
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", only_the_stand_in)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name, value in (
        ("HOME", tmp_path),
        ("HUB_CACHE", tmp_path / "hub"),
        ("HUB_DISABLE_TELEMETRY", 1),
    ):
        monkeypatch.setenv(f"HF_{name}", str(value))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()
