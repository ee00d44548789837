import pytest

from layershift.core.config import Settings
from layershift.core.errors import SettingError


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [(None, None), (0, 0), ("0", 0), (4096, 4096), ("2G", 2 << 30), (" 1.5 MiB", 3 << 19)],
)
def test_a_snapshot_budget_becomes_bytes(typed, nbytes):
    settings = Settings(snapshot_ram=typed, snapshot_disk=typed)
    assert (settings.snapshot_ram, settings.snapshot_disk) == (nbytes, nbytes)


@pytest.mark.parametrize("typed", [-1, "-1G", "lots", "", True, "2G,3G", float("nan")])
def test_a_wrong_snapshot_budget_names_its_flag(typed):
    with pytest.raises(SettingError, match="--snapshot-disk takes a size"):
        Settings(snapshot_disk=typed)
