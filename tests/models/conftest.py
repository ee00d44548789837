import os

import pytest

from tests.logits import assert_same_bits


@pytest.fixture(scope="session")
def devices():
    """The two in LAYERSHIFT_TEST_DEVICES. An unsplit model runs on the first."""
    first, second = os.environ.get("LAYERSHIFT_TEST_DEVICES", "cpu,cpu").split(",")
    return first, second


@pytest.fixture(scope="session")
def assert_same():
    """How closely two runs agree on `devices`."""
    return assert_same_bits
