import shutil
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from layershift.core.progress import silent
from layershift.files.choice import choose, models_among
from layershift.files.gguf_file import GGUFFile
from layershift.files.reference import Remote, parse_reference
from layershift.models.checkpoints import find_model
from tests.files.stand_in import StandInHub
from tests.files.support import refused
from tests.files.tiny import edit_json

SPLIT = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = [
    *SPLIT,
    *(f"m-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "q8_0", "BF16", "IQ2_XS")),
    "mmproj-m-F16.gguf",
    "m-imatrix.gguf",
]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = StandInHub()
    server.files = {name: name.encode() for name in GGUFS}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    connect = socket.create_connection

    def only_the_stand_in(address, *args, **kwargs):
        if address != server.server_address:
            pytest.fail(f"A request for {address} missed the stand-in")
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", only_the_stand_in)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


def find(model, progress=silent):
    return find_model(model, Path("cache"), progress)


def publish(hub, folder):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (" org/repo:Q8_0\n", Remote("org/repo", "Q8_0")),
        ("hf.co/org/repo:q8_0", Remote("org/repo", "q8_0")),
        ("https://huggingface.co/org/repo/", Remote("org/repo")),
        ("https://huggingface.co/org/repo/tree/v2/Q6_K", Remote("org/repo", None, "v2", "Q6_K")),
        (
            "hf.co/org/repo/resolve/main/a%20b.gguf?download=true",
            Remote("org/repo", inside="a b.gguf"),
        ),
        ("hf://org/repo/a.gguf", Remote("org/repo", inside="a.gguf")),
    ],
)
def test_hub_addresses(typed, expected):
    assert parse_reference(typed) == expected


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("Q8_0", "m-q8_0.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("q6_k", SPLIT[0]),
        ("m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_chooses(tag, expected):
    assert choose(models_among(GGUFS), tag, "org/repo") == expected


@pytest.mark.parametrize("tag", ["Q4_K", "F16", "Q2_XS"])
def test_a_tag_matches_whole(tag):
    with refused(f"has no {tag}", "Q6_K, BF16, IQ2_XS, Q4_K_M"):
        find(f"org/repo:{tag}")


def test_without_a_tag():
    assert choose(["a-F16.gguf", "a-Q8_0.gguf"], None, "x") == "a-Q8_0.gguf"
    assert choose(["only.gguf"], None, "x") == "only.gguf"
    with refused("several", "a-Q8_0.gguf, b-Q8_0.gguf"):
        choose(["a-Q8_0.gguf", "b-Q8_0.gguf"], None, "x")


@pytest.mark.parametrize("model", ["org/repo:Q6_K", f"hf.co/org/repo/blob/main/{SPLIT[1]}"])
def test_all_parts_are_downloaded_once(hub, model, capfd):
    reports = []
    path = find(model, lambda *report: reports.append(report))
    assert (path.read_text(), hub.downloads) == (SPLIT[0], SPLIT)
    assert reports[-1] == (f"Downloading {SPLIT[1]}", len(SPLIT[1]), len(SPLIT[1]))
    assert capfd.readouterr() == ("", "")
    hub.requests = 0
    assert (find(model), hub.requests) == (path, 0)
    path.unlink()
    assert find(model).read_text() == SPLIT[0]


def test_a_checkpoint_is_converted_once_from_the_files_it_needs(hub, checkpoint):
    publish(hub, checkpoint)
    needed = sorted(hub.files)
    hub.files |= dict.fromkeys(["onnx/a.onnx", "pytorch_model.bin", "other.safetensors"], b"x")
    reports = []
    path = find("org/repo", lambda *report: reports.append(report))
    assert sorted(hub.downloads) == needed
    task, done, total = reports[-1]
    assert (task, done) == ("Converting repo", total)
    with GGUFFile.open(path) as file:
        assert file.weights["output.weight"].type == "Q8_0"
    reports.clear()
    assert (find("org/repo:q8_0", lambda *report: reports.append(report)), reports) == (path, [])
    with refused("Q4_K_M", "F16, BF16, Q8_0"):
        find("org/repo:Q4_K_M")
    hub.stop()
    assert find("org/repo:F16").name == "repo-F16.gguf"


def test_an_unknown_architecture_is_refused_before_its_tensors_download(hub, checkpoint):
    edit_json(checkpoint / "config.json", model_type="bert")
    publish(hub, checkpoint)
    with refused("org/repo", "'bert'"):
        find("org/repo")
    assert hub.downloads == ["config.json"]


def test_without_a_network(hub):
    path = find("org/repo")
    hub.stop()
    assert find("org/repo") == find("org/repo:q4_k_m") == path
    for model in "org/repo:Q8_0", "org/other":
        with refused("Cannot reach the hub"):
            find(model)


def test_the_hubs_refusals(hub, monkeypatch):
    with refused("org/typo", "neither a path here nor a repository"):
        find("org/typo")
    with refused("no revision v9"):
        find("hf.co/org/repo/tree/v9")
    with refused("vision projector"):
        find("hf://org/repo/mmproj-m-F16.gguf")
    del hub.files[SPLIT[1]]
    with refused("lacks", SPLIT[1]):
        find("org/repo:Q6_K")
    hub.gated = True
    with refused("gated", "HF_TOKEN"):
        find("org/repo")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with refused("disk is full"):
        find("org/repo")


@pytest.mark.parametrize(
    "model", ["a.gguf", "x/a.gguf", "./x/a", "~/no/such", "x/y/z", "models/typo", Path("org/repo")]
)
def test_a_mistyped_path_does_not_go_to_the_hub(hub, model):
    Path("models").mkdir()
    with refused("does not exist"):
        find(model)
    assert hub.requests == 0


def test_local_files_and_folders():
    for name in GGUFS:
        Path("my models", name).parent.mkdir(parents=True, exist_ok=True)
        Path("my models", name).touch()
    assert find("my models") == Path("my models/m-Q4_K_M.gguf")
    assert find("my models:q6_k") == Path("my models", SPLIT[0])
    assert find("'my models/m-BF16.gguf'") == Path("my models/m-BF16.gguf")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.txt", "neither"), ("pytorch_model.bin", "PyTorch"), ("adapter_config.json", "LoRA")],
)
def test_a_folder_without_a_model(tmp_path, name, cause):
    (tmp_path / name).touch()
    with refused(tmp_path, cause):
        find(tmp_path)


def test_a_local_checkpoint_is_converted_again_only_when_it_changes(checkpoint):
    path = find(checkpoint)
    written = path.stat().st_mtime_ns
    assert find(checkpoint / "model.safetensors").stat().st_mtime_ns == written
    edit_json(checkpoint / "config.json", max_position_embeddings=99)
    with GGUFFile.open(find(checkpoint)) as file:
        assert file.metadata["llama.context_length"] == 99
