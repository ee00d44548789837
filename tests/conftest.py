import gc
import os
import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import settings

from benchmarks import hosts
from benchmarks.servers import build_peer
from layershift.core import sequence
from layershift.core.config import Settings
from layershift.scheduler import overlap
from layershift.shards import monitor
from layershift.text.chat_template import ChatTemplate

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
    # torch multiplies float16 into float32 only on a GPU.
    _aten = torch.library.Library("aten", "IMPL")
    _aten.impl("mm.dtype", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype), "CPU")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or every full collection walks all that torch and transformers hold, and stalls the loop."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def same_draws(monkeypatch):
    """For requests without a seed: a random model says anything now and then, or nothing."""
    monkeypatch.setattr(sequence, "secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))


@pytest.fixture(autouse=True)
def no_first_load(monkeypatch):
    """An engine starts without pausing to read the cores' load, which its next poll brings."""
    monkeypatch.setattr(monitor, "_FIRST_SAMPLE_SECONDS", 0)


@pytest.fixture(autouse=True)
def no_micro_batch_trials(monkeypatch):
    """Or the machine's speed would decide how many batches are in flight."""
    monkeypatch.setattr(overlap._Search, "record", lambda *_: None)


@pytest.fixture
def caplog(caplog):
    """Without what earlier tests' tasks and sessions may log when they are collected."""
    gc.collect()
    return caplog


@pytest.fixture
def lazy_templates(monkeypatch):
    """For tests that open many engines: the process for templates starts only if one chats."""
    monkeypatch.setattr(ChatTemplate, "start", mock.Mock())


def pytest_configure(config):
    if config.option.markexpr == "cluster":
        hosts.isolate()


@pytest.fixture(autouse=True, scope="session")
def folders_of_their_own(tmp_path_factory):
    """Engines share snapshots and heat only through a `cache_dir` that a test gives them."""

    def unshared(name):
        usual, new = getattr(Settings, name).fget, tmp_path_factory.mktemp
        path = property(lambda settings: usual(settings) if settings.cache_dir else new(name))
        return mock.patch.object(Settings, name, path)

    # One self-test of the kernels serves the whole session, as it does a user's later starts.
    kernels, usual = tmp_path_factory.mktemp("kernels"), Settings.kernel_path.fget
    path = property(lambda settings: usual(settings) if settings.cache_dir else kernels)
    with (
        unshared("snapshot_path"),
        unshared("heat_path"),
        unshared("hash_path"),
        mock.patch.object(Settings, "kernel_path", path),
    ):
        yield


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs: LAYERSHIFT_TEST_LLAMA_CPP, or built once and cached."""
    if folder := os.environ.get("LAYERSHIFT_TEST_LLAMA_CPP"):
        return Path(folder)
    return build_peer("--for-tests")


@pytest.fixture(scope="session")
def smollm():
    """The default model, downloaded and converted once."""
    from layershift.core.config import default_cache_dir
    from layershift.core.protocols import silent
    from layershift.model_io.resolve import choose_model

    return choose_model(None, default_cache_dir(), silent).fetch()
