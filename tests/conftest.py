import gc
import os
import re

# Test files run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from paddlenlp_asp.runtime import blas as blas

# isort: split
import paddle
import pytest
from paddlenlp.utils.log import logger

from tests.device import simulator


def pytest_addoption(parser):
    parser.addoption(
        "--require-device", action="store_true", help="fail, not skip, without the simulated device"
    )
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that CI has no time for")


def is_exhaustive(item):
    mark, case = item.get_closest_marker("exhaustive"), item.name.partition("[")[2][:-1]
    return mark and re.fullmatch(mark.kwargs.get("cases", ".*"), case)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=list(filter(is_exhaustive, items)))
        items[:] = [item for item in items if not is_exhaustive(item)]
    for item in items:
        if item.get_closest_marker("device") or item.get_closest_marker("transformers"):
            item.add_marker("slow")


def pytest_collection_finish():
    # PaddleNLP collects garbage at every load, and need not walk through all that has been imported.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not paddle.device.cuda.device_count():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("device") and (reason := simulator.obstacle()):
        if item.config.getoption("--require-device"):
            pytest.fail(reason)
        pytest.skip(reason)
    if (
        item.get_closest_marker("transformers")
        and not {"TRANSFORMERS_PYTHON", "OPTIMUM_PYTHON"} <= os.environ.keys()
    ):
        pytest.skip("needs TRANSFORMERS_PYTHON and OPTIMUM_PYTHON, as .ci/run sets them")


@pytest.fixture
def log(caplog):
    """What PaddleNLP's logger, which does not propagate, has printed."""
    logger.logger.addHandler(caplog.handler)
    yield caplog
    logger.logger.removeHandler(caplog.handler)


@pytest.fixture(params=["host", "device"])
def code_path(request, monkeypatch):
    """Runs a test twice: as on a CPU, and through the Paddle operations that a GPU tensor takes."""
    if request.param == "device":
        monkeypatch.setattr("paddlenlp_asp.masks.arrays.host_view", lambda tensor: None)
