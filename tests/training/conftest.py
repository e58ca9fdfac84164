import pytest

from megatron_lite.training import Engine
from tests import jobs


@pytest.fixture(scope="session")
def teachers(tmp_path_factory):
    """A folder with a checkpoint of each of `jobs.TEACHERS`."""
    folder = tmp_path_factory.mktemp("teachers")
    for name, flags in jobs.TEACHERS.items():
        Engine(jobs.job(flags)).save(folder / name)
    return folder
