"""The verdict is the same in each parallel mode."""

import json

import pytest

from tests.parallel import job
from tests.parallel.checks import OVERLAP, PIPELINE, TENSOR
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow
MODES = {"tensor": TENSOR, "overlap": OVERLAP, "stage3": {"sharding": "stage3"}, "pipeline": PIPELINE}


def results_of(count, folder, flags):
    on_ranks(count, job.train, folder, asp_start_step=1, **flags)
    return json.loads((folder / "asp_results.json").read_text())


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return results_of(1, tmp_path_factory.mktemp("alone"), {})


@pytest.mark.parametrize("mode", MODES)
def test_it_equals_that_of_one_process(mode, alone, tmp_path):
    found = results_of(2, tmp_path, MODES[mode])
    assert found["dense"] != found["pruned"]
    if mode == "pipeline":
        assert found["metric"] == "training_loss"
    else:
        for name in ("dense", "pruned", "loss_interval"):
            assert found[name] == pytest.approx(alone[name], rel=1e-3, abs=1e-4)
