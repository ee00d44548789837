import json
import os

import numpy as np
import pytest

from layershift.stores.experts.heat import MAX_LOADED_HEAT, load_heat, save_heat
from tests.stores.snapshots.support import disk_full
from tests.support import DATA

HEAT = np.array([[0, 5, 1], [4000, 0, 7]], np.int64)


def test_heat_comes_back_for_its_own_model_only(tmp_path, caplog):
    save_heat(tmp_path / "new", "abc", HEAT)
    loaded = load_heat(tmp_path / "new", "abc", (2, 3))
    assert (loaded.dtype, loaded.tolist()) == (np.int64, HEAT.tolist())
    assert load_heat(tmp_path / "new", "other", (2, 3)) is None
    assert not caplog.records


def test_a_file_of_format_1_is_read():
    assert load_heat(DATA / "format-1-heat", "0123abcd", (2, 3)).tolist() == HEAT.tolist()


def test_old_counts_shrink_and_keep_their_proportions(tmp_path):
    save_heat(tmp_path, "abc", np.array([[2**62, 2**61, 0]]))
    assert load_heat(tmp_path, "abc", (1, 3)).tolist() == [[MAX_LOADED_HEAT, 2048, 0]]


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"format":1,"model":"abc","heat":[[0,5',
        b"\xff\x00",
        b"[]",
        {"format": 2},
        {"model": "xyz"},
        {"heat": [[1, 2, 3]]},
        {"heat": [[1, 2, 3], [1, 2]]},
        {"heat": [[1, 2, 3], [1, 2, -1]]},
        {"heat": [[1, 2, 3], [1, 2, 2**63]]},
        {"heat": [[1, 2, 3], [1, 2, 0.5]]},
    ],
)
def test_damage_is_one_line_in_the_log(tmp_path, caplog, damage):
    save_heat(tmp_path, "abc", HEAT)
    (path,) = tmp_path.iterdir()
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(path.read_text()) | damage).encode()
    path.write_bytes(damage)
    assert load_heat(tmp_path, "abc", (2, 3)) is None
    (line,) = caplog.messages
    assert str(path) in line


def test_a_full_disk_keeps_the_old_file(tmp_path, caplog, monkeypatch):
    save_heat(tmp_path, "abc", HEAT)
    monkeypatch.setattr(os, "fsync", disk_full)
    save_heat(tmp_path, "abc", HEAT + 1)
    assert "No space left" in caplog.text
    assert len(list(tmp_path.iterdir())) == 1
    assert load_heat(tmp_path, "abc", (2, 3)).tolist() == HEAT.tolist()
