import pytest

from tests.workers import Workers


def _workers(world, tmp_path_factory):
    workers = Workers(world, tmp_path_factory.mktemp("group") / "store")
    yield workers
    workers.close()


@pytest.fixture(scope="session")
def one(tmp_path_factory):
    yield from _workers(1, tmp_path_factory)


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    yield from _workers(2, tmp_path_factory)
