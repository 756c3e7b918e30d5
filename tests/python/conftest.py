import fcntl
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from torch._subclasses.fake_tensor import FakeTensorMode

from deltarelay import _native

os.environ["HF_HUB_OFFLINE"] = "1"  # TRL would send telemetry, and transformers look for kernels.

_DRAWS = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
# A GPU has more kernels to reach, and its host more cores for the oracle.
settings.register_profile("quick", _DRAWS, max_examples=30 if torch.cuda.is_available() else 6, phases=[Phase.generate])
settings.register_profile("thorough", _DRAWS, max_examples=200)
settings.load_profile("quick")


def pytest_configure(config):
    # Parallel workers would otherwise each take every core.
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "frameworks":
            item.add_marker("framework")
    items.sort(key=lambda item: item.originalname not in ("test_processes", "test_trainers"))  # The longest first.


def pytest_runtest_teardown():
    # Parallel workers share the GPU's memory.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        if not _native.system_info().has_cuda:
            pytest.skip("deltarelay was built without CUDA")
        if item.get_closest_marker("large") and torch.cuda.get_device_properties(0).total_memory < 75 * 2**30:
            pytest.skip("needs a GPU of 80 GB")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def much_memory(tmp_path_factory):
    """Parallel workers take turns at the tests that need many gigabytes."""
    with (tmp_path_factory.getbasetemp().parent / "deltarelay-memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(params=["gdn", "kda"])
def rule(request):
    return request.param


@pytest.fixture
def compiler_on_threads():
    """Without a GPU, PyTorch's first fake mode installs a global that dies with its thread, and crashes later."""
    with FakeTensorMode():
        pass
