import base64
import os
import shutil
import socket
import threading
import traceback
from contextlib import closing

import fsspec
import gguf
import pytest
from fsspec.implementations.local import LocalFileSystem

from layershift import LayershiftError
from layershift.core.errors import ExpertStoreError, SettingError
from layershift.expert_stores import open_store
from layershift.stores.experts import url as url_store
from layershift.stores.experts.registry import public_name
from tests.models.edits import ModelCopy
from tests.stores.experts.support import GRANITE, FileServer, experts_of, fetch, flipped

WHOLE = GRANITE.read_bytes()


@pytest.fixture
def store(files, model):
    with closing(open_store(files.url(), model, {"retries": "3"})) as store:
        files.requests.clear()
        yield store


@pytest.fixture
def key(model):
    return model.keys()[9]


@pytest.fixture
def sampled(monkeypatch):
    """The tiny model is checked as a large one would be."""
    monkeypatch.setattr(url_store, "WHOLE_BYTES", 1 << 16)
    monkeypatch.setattr(url_store, "SAMPLE_BYTES", 64)


def test_an_expert_costs_three_requests_and_one_local_read_ever(
    store, files, model, key, monkeypatch
):
    expected = fetch(store, key)
    assert expected == model.read(key)
    monkeypatch.setattr(model.file.parts[0], "read_into", None)
    assert fetch(store, key) == expected
    assert len(files.requests) == 6


@pytest.mark.parametrize("fault", ["drop", "hang up", 500, 503, 429])
def test_a_passing_fault_is_retried(store, files, model, key, fault):
    files.faults.extend([fault] * 3)
    assert fetch(store, key) == model.read(key)
    assert len(files.requests) == 6
    assert store.statistics() == (1, model.nbytes(key))


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("drop", "after 4 attempts: the connection was dropped"),
        (503, "after 4 attempts: HTTP 503"),
        (403, "answers HTTP 403"),
        ("ignore ranges", "ignores range requests"),
        ("other range", "sends other ranges"),
    ],
)
def test_a_lasting_fault_is_named_until_it_ends(store, files, model, key, fault, said):
    files.lasting = fault
    with pytest.raises(ExpertStoreError, match=said):
        fetch(store, key)
    with pytest.raises(ExpertStoreError, match=said):
        open_store(files.url(), model, {"retries": "3"})
    files.lasting = None
    assert fetch(store, key) == model.read(key)


@pytest.mark.parametrize(
    "options", [{"timeout": "0.02", "retries": "1"}, {"timeout": "3600", "deadline": "0.05"}]
)
def test_silence_times_out(files, model, options):
    files.lasting = "hang"
    with pytest.raises(ExpertStoreError, match="timed out"):
        open_store(files.url(), model, options)


def test_closing_ends_a_read_that_hangs(files, model, key):
    store = open_store(files.url(), model, {"timeout": "3600", "deadline": "3600"})
    files.lasting = "hang"
    (read,) = store.lease([key])
    files.hanging.wait()
    store.close()
    assert "closed" in str(read.exception(0))


def test_a_server_that_is_down_is_named(model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ExpertStoreError, match="1 attempt: Connection refused"):
            open_store(f"http://127.0.0.1:{unused.getsockname()[1]}/m", model, {"retries": "0"})


@pytest.mark.usefixtures("sampled")
@pytest.mark.parametrize(
    ("other", "said"),
    [
        (WHOLE[:-1], "bytes instead of"),
        (WHOLE + b"\0", "bytes instead of"),
        (b"", "0 bytes instead of"),
        (flipped(WHOLE, 500), "they differ"),
        (flipped(WHOLE, -1), "they differ"),
        (flipped(WHOLE, *range(len(WHOLE) // 2, len(WHOLE) * 6 // 10, 50)), "they differ"),
    ],
    ids=["shorter", "longer", "empty", "header", "last byte", "a stretch of tensors"],
)
def test_another_file_is_refused_in_few_requests(files, model, other, said):
    files.files[GRANITE.name] = other
    with pytest.raises(ExpertStoreError, match=rf"is not the same file as granitemoe.gguf.*{said}"):
        open_store(files.url(), model)
    assert len(files.requests) <= url_store.SAMPLES + 2


@pytest.mark.usefixtures("sampled")
@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
def test_one_changed_byte_never_gets_through(files, model, key, validator):
    files.validator, other = validator, model.keys()[0]
    with closing(open_store(files.url(), model)) as store:
        for changed in flipped(WHOLE, model.ranges(key)[2].offset + 1), WHOLE[:1000]:
            files.files[GRANITE.name] = changed
            with pytest.raises(ExpertStoreError, match="is not the same file"):
                fetch(store, key)
        files.files[GRANITE.name], files.edition = WHOLE, 1  # put back, with a new date
        assert fetch(store, other) == model.read(other)
        assert fetch(store, key) == model.read(key)


def test_an_edit_that_the_samples_miss_never_gets_through(files, model, key, monkeypatch):
    monkeypatch.setattr("layershift.stores.experts.url.WHOLE_BYTES", 1 << 16)
    monkeypatch.setattr("layershift.stores.experts.url.SAMPLES", 2)
    files.files[GRANITE.name] = flipped(WHOLE, model.ranges(key)[2].offset + 1)
    with (
        closing(open_store(files.url(GRANITE.name), model)) as store,
        pytest.raises(ExpertStoreError, match="is not the same file"),
    ):
        fetch(store, key)


def test_a_split_model_is_found_by_any_part(tmp_path, monkeypatch):
    writer = gguf.GGUFWriter
    monkeypatch.setattr(gguf, "GGUFWriter", lambda *given: writer(*given, split_max_tensors=25))
    ModelCopy.of(GRANITE).write(tmp_path / "é m.gguf")
    paths = sorted(tmp_path.iterdir())
    with experts_of(paths[0]) as model, FileServer(*paths) as files:
        keys = model.keys()[::7]
        assert len({span.part for key in keys for span in model.ranges(key)}) > 1
        for url in files.url(paths[-1].name) + "?a=b/c", f"file://{paths[1]}", None:
            with closing(open_store(url or "disk", model)) as store:
                assert all(fetch(store, key) == model.read(key) for key in keys)
        with pytest.raises(SettingError, match=f"names 1 file.*is in {len(paths)}"):
            open_store(files.url("whole.gguf"), model)


def test_credentials_reach_the_server_as_typed_and_no_message(files, model):
    query = "?Signature=sesame%2Fopen%3D%7E"
    url = files.url(f"moved/{GRANITE.name}", login="alice:hunter2@") + query
    options = {"storage": '{"headers": {"X-Token": "swordfish"}}', "retries": "0"}
    open_store(url, model, options).close()
    assert {path.removeprefix("/moved") for path, _ in files.requests} == {
        f"/{GRANITE.name}{query}"
    }
    _, headers = files.requests[0]
    assert headers["X-Token"] == "swordfish"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"alice:hunter2").decode()
    for files.lasting in 403, 503, "hang up", "drop", "ignore ranges", 1000:
        with pytest.raises(ExpertStoreError, match=r"127\.0\.0\.1") as caught:
            open_store(url, model, options)
        told = "".join(traceback.format_exception(caught.value))
        assert not any(secret in told for secret in ("hunter2", "sesame", "swordfish"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("disk", "disk"),
        ("https://me:p@ss@host:81/m.gguf?sig=a@b#c", "https://host:81/m.gguf"),
        ("https://me:pa/ss@host/m.gguf", "https://..."),
        ("http://[::1]:80/m.gguf", "http://[::1]:80/m.gguf"),
        ("hf://org/repo@main/m.gguf", "hf://org/repo@main/m.gguf"),
        ("tar://a/m.gguf::sftp://me:pass@host/a.tar", "tar://a/m.gguf::sftp://host/a.tar"),
        ("tar://m.gguf::sftp://me:pass@host/a.tar", "tar://..."),
        ("host/m.gguf?sig=1", "host/m.gguf"),
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    assert public_name(url) == shown


class Bucket(LocalFileSystem):
    """An object store of the local files, whose reads first call `before`."""

    cachable, before = False, staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("bucket://")

    def cat_file(self, *arguments, **options):
        self.before()
        return super().cat_file(*arguments, **options)


@pytest.fixture
def bucket(tmp_path):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    return shutil.copy(GRANITE, tmp_path / "m.gguf")


def test_an_object_store_is_watched_for_changes_too(bucket, model, key):
    with closing(open_store(f"bucket://{bucket}", model)) as store:
        bucket.write_bytes(flipped(WHOLE, model.ranges(key)[0].offset))
        os.utime(bucket, (1, 1))
        with pytest.raises(ExpertStoreError, match="is not the same file"):
            fetch(store, key)
        bucket.unlink()
        with pytest.raises(ExpertStoreError, match="is no file"):
            fetch(store, key)
        bucket.write_bytes(WHOLE)
        assert fetch(store, key) == model.read(key)


def test_an_object_store_that_hangs_or_tells_secrets(bucket, model, monkeypatch):
    def tell():
        raise RuntimeError("the key swordfish\nis wrong at https://host/b?sig=sesame")

    url, over = f"bucket://{bucket}", threading.Event()
    monkeypatch.setattr(Bucket, "before", staticmethod(tell))
    with pytest.raises(ExpertStoreError, match=r"the key \.\.\. is wrong at https://host/b\. "):
        open_store(url, model, {"retries": "0", "storage": '{"secret": "swordfish"}'})
    monkeypatch.setattr(Bucket, "before", over.wait)
    with pytest.raises(ExpertStoreError, match="timed out"):
        open_store(url, model, {"retries": "0", "timeout": "0.01"})
    over.set()


@pytest.mark.parametrize(
    ("url", "options", "said"),
    [
        ("absent://b/m.gguf", {}, "Install absentfs"),
        ("unheard://b/m.gguf", {}, "Protocol not known: unheard"),
        ("http://", {}, "Check the URL"),
        ("file:///m.gguf", {"storage": "anon"}, "JSON object"),
        ("file:///m.gguf", {"timeout": "0"}, "timeout takes a number"),
        ("file:///m.gguf", {"anon": "1"}, "deadline, retries, storage, threads, timeout"),
    ],
)
def test_a_wrong_url_or_option_says_what_to_do(model, url, options, said):
    fsspec.register_implementation("absent", "absentfs.Absent", True, "Install absentfs")
    with pytest.raises(LayershiftError, match=said):
        open_store(url, model, options)
