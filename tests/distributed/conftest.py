import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Four processes, shared by all the tests."""
    processes = Ranks(4, tmp_path_factory.mktemp("ranks"))
    yield processes
    processes.close()
