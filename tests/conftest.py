import os

# Without this, MKL takes its slowest matmul on AMD processors. It is read when Paddle loads.
os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")

import paddle
import pytest
from paddlenlp.utils.log import logger


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not paddle.device.cuda.device_count():
        pytest.skip("needs a GPU")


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
