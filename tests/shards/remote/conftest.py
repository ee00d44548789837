import pytest

from benchmarks import hosts


@pytest.fixture(scope="session")
def cluster():
    if not hosts.is_isolated():
        pytest.skip("run `pytest -m cluster`, which keeps Ray off the network")
    with hosts.cluster() as node:
        yield node


@pytest.fixture
def node(cluster):
    """The second machine, running and plugged in."""
    cluster.boot()
    cluster.plug(True)
    cluster.limit(None)
    return cluster
