"""Programs that follow the docs of release 229da26 keep working.

The folder has that release's interface, as `tests/interface.py` lists it, and its two example
plug-ins, byte for byte.
"""

import sys

import pytest

from layershift import Engine, expert_stores
from tests.interface import MODEL, interface
from tests.logits import errors, run_alone
from tests.models.fixtures import FLOAT32_LIMIT
from tests.models.test_plugins import PROMPT, arcee  # noqa: F401
from tests.support import DATA, lay_out_package, reply_ids

RELEASE = DATA / "release-229da26"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(group, name, target):
        module = target.partition(":")[0]
        project = f'[project.entry-points."layershift.{group}"]\n{name} = "{target}"'
        path = lay_out_package(tmp_path / "site", project, (RELEASE / f"{module}.py").read_text())
        monkeypatch.syspath_prepend(path.parent)
        installed.append(module)

    installed = []
    yield install
    for module in installed:
        sys.modules.pop(module, None)


async def test_every_command_flag_route_field_metric_and_python_name_is_still_there():
    released = set((RELEASE / "interface.txt").read_text().splitlines())
    assert {line.split()[0] for line in released} >= {"flag", "route", "json", "metric", "python"}
    assert not sorted(released - await interface())


async def test_its_architecture_plug_in_gives_the_logits_of_transformers(install, arcee):  # noqa: F811
    install("architectures", "arcee", "layershift_arcee:Arcee")
    path, model = arcee
    async with Engine.open(path, devices="cpu,cpu", boundaries=[1], cache_type="f32") as engine:
        run = await run_alone(engine, PROMPT)
    expected = model(input_ids=model.lm_head.weight.new_tensor([PROMPT]).long()).logits[0]
    assert errors(run.logits, expected.numpy()).max() < FLOAT32_LIMIT


async def test_its_store_plug_in_conforms_and_changes_no_token(install, tmp_path):
    install("expert_stores", "sqlite", "layershift_sqlite:SqliteStore")
    options = {"path": str(tmp_path / "experts.sqlite")}
    assert not any(expert_stores.check_store("sqlite", MODEL, options).values())
    async with Engine.open(MODEL) as engine:
        expected = await reply_ids(engine, [5, 6, 7])
    settings = {"expert_store": "sqlite", "expert_options": options, "expert_cache": 0}
    async with Engine.open(MODEL, **settings) as engine:
        assert await reply_ids(engine, [5, 6, 7]) == expected
        assert engine.status()["experts"]["reads"]
