import pytest
from hypothesis import given
from hypothesis import strategies as st

from layershift.core.config import parse_boundaries
from layershift.core.devices import Device
from layershift.core.errors import LayoutError, SettingError
from layershift.core.layout import Layout


@given(
    st.lists(st.integers(-1, 7) | st.booleans() | st.just(6.0), max_size=4) | st.text() | st.none()
)
def test_a_layout_covers_each_layer_once_or_is_refused(boundaries):
    try:
        ranges = Layout.checked(boundaries, shards=3, layers=6).ranges
    except LayoutError as error:
        assert "such as [2, 4, 6]" in str(error)
        assert "\n" not in str(error)
    else:
        assert len(ranges) == 3
        assert [layer for layers in ranges for layer in layers] == list(range(6))


@pytest.mark.parametrize("typed", ["10,30", "10, 30", " 10 30 ", "[10, 30]", "10/30", "10,30,"])
def test_boundaries_as_people_type_them(typed):
    assert parse_boundaries(typed) == [10, 30]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("CUDA:1", "cuda:1"),
        ("cuda0", "cuda:0"),
        ("cuda", "cuda:0"),
        ("CPU", "cpu"),
        ("cpu:2-5", "cpu:2-5"),
    ],
)
def test_devices_as_people_type_them(typed, meant):
    assert str(Device.parse(typed)) == meant


@pytest.mark.parametrize("typed", ["tpu:0", "cpu:3-1", "cuda:0-1", "cpu:x"])
def test_what_is_no_device_is_named(typed):
    with pytest.raises(SettingError, match=typed):
        Device.parse(typed)
