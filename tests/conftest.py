from importlib.util import find_spec

import pytest
from hypothesis import settings

from minitransformer.devices import share_the_gpu
from tests.helpers import first_is_quick, small_model

share_the_gpu()
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    return 0 if find_spec("libtpu") else 2  # a TPU admits one process


@pytest.fixture(scope="session", autouse=True)
def compiled_code_stays_out_of_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", params=first_is_quick(["llama", "gpt2"]))
def model(request):
    """Caches treat all families alike. model/test_families.py tries each in `make test`."""
    return small_model(request.param)
