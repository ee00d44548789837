"""The package of examples/sqlite_experts, which is also the tutorial of docs/moe-offload.md."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import aiohttp
import pytest

from layershift import Engine, expert_stores
from layershift.core.errors import ExpertStoreError, SettingError
from tests.cli.harness import failure, printed, run, serve
from tests.logits import assert_same_bits, logits_of, run_alone
from tests.stores.experts.support import GRANITE, faults_in
from tests.support import lay_out_package

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "sqlite_experts"
NAME = "layershift_sqlite"


@pytest.fixture
def module(tmp_path, monkeypatch):
    files = EXAMPLE / "pyproject.toml", EXAMPLE / f"{NAME}.py"
    path = lay_out_package(tmp_path / "site", *map(Path.read_text, files))
    monkeypatch.syspath_prepend(path.parent)
    yield path
    sys.modules.pop(NAME, None)


def test_the_page_shows_the_example_as_it_is():
    page = (ROOT / "docs" / "moe-offload.md").read_text()
    assert (EXAMPLE / f"{NAME}.py").read_text() in page
    assert (EXAMPLE / "pyproject.toml").read_text() in page


def test_it_is_listed_unimported_and_conforms(module, tmp_path):
    assert "sqlite" in expert_stores.names()
    assert NAME not in sys.modules
    options = {"path": str(tmp_path / "e.sqlite")}
    assert faults_in(expert_stores.check_store("SQLite", GRANITE, options)) == {}
    with pytest.raises(ExpertStoreError, match=r"sqlite did not open .*unable to open"):
        expert_stores.check_store("sqlite", GRANITE, {"path": str(tmp_path / "no" / "folder")})


async def test_it_gives_the_same_logits_from_its_file_alone(module, tmp_path, monkeypatch):
    prompt, options = range(10, 30), {"path": tmp_path / "e.sqlite"}
    settings = {"expert_store": "sqlite", "expert_cache": "100k", "expert_options": options}
    expected = await logits_of(GRANITE, prompt)
    async with Engine.open(GRANITE, **settings) as engine:
        assert_same_bits((await run_alone(engine, prompt)).logits, expected)
    monkeypatch.delattr(expert_stores.ExpertModel, "read")
    assert_same_bits(await logits_of(GRANITE, prompt, **settings), expected)


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise ImportError('no\\nwheel')", "no wheel"), ("SqliteStore = 3", "cannot be called")],
)
def test_a_broken_plug_in_is_named_and_harms_no_other_store(module, code, cause):
    module.write_text(code)
    with pytest.raises(SettingError, match=f"{NAME}:SqliteStore failed .*{cause}"):
        expert_stores.lookup("sqlite")
    assert expert_stores.lookup("disk").__name__ == "DiskStore"


def test_the_command_fails_for_a_store_that_breaks_a_rule(module, tmp_path):
    module.write_text(module.read_text().replace("return row[0]", "return row[0][::-1]"))
    option = f"--expert-option=path={tmp_path / 'e.sqlite'}"
    result = run("check-store", "sqlite", GRANITE, option, PYTHONPATH=str(module.parent))
    assert "The store breaks" in failure(result, 1)
    assert "FAILED  keeps leased bytes" in result.stdout


@pytest.mark.slow
async def test_pip_installs_it_and_the_server_serves_with_it(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), str(tmp_path / "site")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(pip, check=True)
    option = "--expert-option", f"path={tmp_path / 'e.sqlite'}"
    assert run("check-store", "sqlite", GRANITE, *option, PYTHONPATH=site).returncode == 0
    variables = {"PYTHONPATH": site, "LAYERSHIFT_EXPERT_STORE": "sqlite"}
    async with (
        serve(GRANITE, "--expert-cache", "100k", *option, **variables) as process,
        aiohttp.ClientSession(await printed(process), raise_for_status=True) as http,
    ):
        await http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 8})
        experts = (await (await http.get("/admin/shards")).json())["experts"]
    assert experts["store"] == "sqlite"
    with closing(sqlite3.connect(tmp_path / "e.sqlite")) as database:
        (rows,) = database.execute("SELECT count(*) FROM experts").fetchone()
    assert rows >= sum(map(bool, experts["heat"][0])) > 0
