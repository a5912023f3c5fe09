"""Fixtures. A test that takes `placement` runs on the CPU, on a GPU, and in each offload mode."""

import inspect
import os

import pytest
import torch

import mock_driver
from placements import CPU, GPU, MAPPED, OFFLOAD, make_pytest_params
from rank_pool import RankPool, on_three_ranks, on_two_ranks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Schedules all multi-rank tests on one xdist worker, so that the ranks start only once."""
    for item in items:
        if {"ranks", "three_ranks"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test marked `on_two_ranks` or `on_three_ranks`. All ranks must return equal values."""
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    for mark in (on_two_ranks.mark, on_three_ranks.mark):
        if mark in pyfuncitem.own_markers:
            arguments = (fixtures[name] for name in inspect.signature(test).parameters)
            first, *others = fixtures[mark.args[0]].run(test, *arguments)
            assert others == [first] * len(others)
            return True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if mock_driver.IN_USE or os.environ.get("FUSED_ADAM_REQUIRE"):
            pytest.fail("this run requires a GPU, but torch finds none")
        pytest.skip("torch finds no GPU; scripts/with-mock-driver provides one")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=make_pytest_params(cpu=CPU, gpu=GPU, offload=OFFLOAD, mapped=MAPPED))
def placement(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def driver():
    """The mock driver's control functions. Skips the test on a real GPU."""
    if not mock_driver.IN_USE:
        pytest.skip("requires the mock driver")
    control = mock_driver.load_control_library()
    yield control
    control.mock_driver_reset()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with RankPool(tmp_path_factory.mktemp("ranks") / "store") as pool:
        yield pool


@pytest.fixture(scope="session")
def three_ranks(tmp_path_factory):
    """Unlike `ranks`, these processes can use the GPUs."""
    with RankPool(tmp_path_factory.mktemp("three") / "store", world_size=3, with_gpus=True) as pool:
        yield pool
