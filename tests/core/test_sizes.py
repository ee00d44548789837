"""A size is read as it was meant, or refused."""

import pytest

from layershift.core.config import Settings, parse_device_sizes
from layershift.core.devices import Device
from layershift.core.errors import SettingError
from tests.support import one_line

GPUS = [Device.parse("cuda:0"), Device.parse("cuda:1")]


@pytest.mark.parametrize("typed", ["1,5G", "8,192M", "0,5 GB", "10", "8192", "1.5", "8 192M"])
def test_an_ambiguous_size_is_refused(typed):
    with one_line(SettingError, "--snapshot-disk"):
        Settings(snapshot_disk=typed)
    for listed in typed, f"cuda:0={typed}", f"cuda:0={typed},cuda:1=2G":
        with one_line(SettingError, "--memory"):
            parse_device_sizes("--memory", listed, GPUS)


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("0", 0),
        (10, 10),
        ("10B", 10),
        ("2147483648", 2**31),
        (" 1.5 gib", 3 << 29),
        (2e9, 2 * 10**9),
    ],
)
def test_a_plain_size_is_read(typed, nbytes):
    assert Settings(snapshot_disk=typed).snapshot_disk == nbytes
    assert parse_device_sizes("--memory", {"cuda:0": typed}, GPUS) == {GPUS[0]: nbytes}


def test_a_named_size_wins_and_two_for_one_device_are_refused():
    assert parse_device_sizes("--memory", "cuda:0=2G,1G", GPUS) == {GPUS[0]: 2**31, GPUS[1]: 2**30}
    for typed in "8G,16G", "cuda:0=8G,cuda:0=16G":
        with one_line(SettingError, "two sizes"):
            parse_device_sizes("--memory", typed, GPUS)
