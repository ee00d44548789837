import struct

import pytest

from layershift.scheduler.kv.prefix_cache import common_length


@pytest.mark.parametrize("shared", [0, 1, 63, 64, 65, 200])
def test_the_common_length_ends_at_the_first_token_that_differs(shared):
    def packed(*rest):
        return struct.pack(f"<{shared + len(rest)}I", *range(shared), *rest)

    for other in (), (1,), (1 << 31, 5), (256,) + (0,) * 99:
        assert common_length(packed(*[0] * 100), bytearray(packed(*other))) == shared
