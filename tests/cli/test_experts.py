import json

import pytest

from layershift.core.config import Settings
from tests.cli.harness import MODEL, failure, run
from tests.support import DATA

PLAN = "plan", DATA / "granitemoe.gguf", "--device", "cpu"


def planned(*flags, **variables):
    return json.loads(run(*PLAN, "--json", *flags, **variables).stdout)["experts"]


def test_flags_and_variables_choose_the_store():
    disk = planned("--expert-cache", "0.25 MB", LAYERSHIFT_EXPERT_STORE="Disk")
    assert disk["store"] == "disk"
    assert 1 << 17 < disk["cache_bytes"] <= 1 << 18
    assert planned("-ncmoe", 2, LAYERSHIFT_EXPERT_STORE="")["stored_layers"] == [0, 1]
    assert planned("-cmoe")["stored_layers"] == disk["layers"]


def test_a_plan_describes_the_experts_without_reaching_their_store():
    assert "layers, all resident." in run(*PLAN).stdout
    table = run(*PLAN, "--expert-store", "file:///none?sig=sesame", "--expert-cache", 0).stdout
    assert "The store file:///none supplies all of them, with a cache of 0.0 MiB." in table
    assert "Experts" not in run("plan", MODEL).stdout


@pytest.mark.parametrize(
    "flags", ["--expert-cache lots", "--n-cpu-moe -1", "--expert-option threads"]
)
def test_wrong_usage_is_one_line(flags):
    assert flags.split()[0] in failure(run("serve", *flags.split()), 2)


def test_settings_keep_a_url_as_typed_and_out_of_their_repr():
    settings = Settings(expert_store=" s3://B/m?Sesame ", expert_options={"Sesame": 2})
    assert (settings.expert_store, settings.expert_options) == ("s3://B/m?Sesame", {"Sesame": "2"})
    assert "Sesame" not in repr(settings)
    assert Settings(expert_store=" ").expert_store == "auto"
