import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

from benchmarks.servers import build_peer
from layershift.core.settings import Settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def folders_of_their_own(tmp_path_factory):
    """Engines share snapshots and heat only through a `cache_dir` that a test gives them."""

    def unshared(name):
        usual, new = getattr(Settings, name).fget, tmp_path_factory.mktemp
        path = property(lambda settings: usual(settings) if settings.cache_dir else new(name))
        return mock.patch.object(Settings, name, path)

    with unshared("snapshot_path"), unshared("heat_path"):
        yield


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs: LAYERSHIFT_TEST_LLAMA_CPP, or built once and cached."""
    if folder := os.environ.get("LAYERSHIFT_TEST_LLAMA_CPP"):
        return Path(folder)
    return build_peer()


@pytest.fixture(scope="session")
def smollm():
    """The default model, downloaded and converted once."""
    from layershift.core.progress import silent
    from layershift.core.settings import default_cache_dir
    from layershift.models.checkpoints import find_model

    return find_model(None, default_cache_dir(), silent)
