import pytest

from layershift.stores.experts import fetcher
from tests.stores.experts.support import GRANITE, FileServer, experts_of


@pytest.fixture
def model():
    with experts_of(GRANITE) as model:
        yield model


@pytest.fixture
def files(monkeypatch):
    monkeypatch.setattr(fetcher, "_MIN_BACKOFF", 0.001)
    with FileServer(GRANITE) as server:
        yield server
