import subprocess
import sys

import pytest

from layershift import expert_stores
from layershift.core.errors import ExpertStoreError, SettingError
from layershift.stores.experts import registry
from layershift.stores.experts.local import DiskStore


@pytest.fixture(autouse=True)
def own_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))


def test_the_built_in_stores_are_listed():
    assert {"auto", "disk", "host", "resident"} <= set(expert_stores.names())
    assert expert_stores.lookup(" Disk ") is DiskStore


def test_a_factory_gets_the_model_and_its_options(model):
    calls = []
    registry.register("Mine", lambda *given: calls.append(given) or DiskStore(model, {}))
    registry.open_store("MINE", model, {"colour": "red"}).close()
    assert calls == [(model, {"colour": "red"})]
    assert "mine" in expert_stores.names()


def test_an_unknown_name_is_quoted_with_the_known_ones():
    with pytest.raises(SettingError, match=r"'dsik'.*auto, disk, host, resident"):
        expert_stores.lookup("dsik")


@pytest.mark.parametrize("name", ["DISK", "auto", "", "a b", "s3://x"])
def test_a_taken_or_malformed_name_is_refused(name):
    with pytest.raises(SettingError, match="name"):
        expert_stores.register(name, lambda model, options: None)


def test_auto_is_no_store_of_its_own(model):
    with pytest.raises(SettingError, match="Name one"):
        expert_stores.open_store("auto", model)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [(lambda *_: int("a\nb"), "ValueError"), (lambda *_: object(), "lacks lease, release")],
)
def test_a_factory_that_fails_gives_one_line(model, factory, cause):
    registry.register("mine", factory)
    with pytest.raises(ExpertStoreError, match=rf"^The expert store mine .*{cause}.*\.$"):
        registry.open_store("mine", model)


def test_the_public_module_imports_nothing_heavy():
    code = "import sys, layershift.expert_stores; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "layershift.expert_stores" in imported
    assert {"torch", "fsspec", "aiohttp"}.isdisjoint(imported)
