"""run_pretrain.py on several ranks."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from paddlenlp_asp import load_pretrained
from tests.examples.test_run_pretrain import QUICKSTART, TINY
from tests.parallel.checks import OVERLAP, PIPELINE, TENSOR
from tests.ranks import ENVIRONMENT, free_ports, on_ranks
from tests.support import ROOT, as_flags, is_2_4, linears, run_example, weights

pytestmark = pytest.mark.slow
CONFIGS = ROOT / "llm_configs"
SMALL = TINY | {"logging_steps": 2}


def assert_saved_sparse(folder):
    assert all(map(is_2_4, linears(weights(load_pretrained(folder)[0])).values()))


def test_the_documented_launch_line(tmp_path):
    launch = f"-m paddle.distributed.launch --host 127.0.0.1 --ips 127.0.0.1 --start_port {free_ports(1)[0]}"
    command = [sys.executable, *launch.split(), "--nproc_per_node", "2", ROOT / "examples/run_pretrain.py"]
    command += [CONFIGS / "cpu/sharding_overlap.json", *as_flags(SMALL | {"output_dir": tmp_path})]
    environment = os.environ | ENVIRONMENT | {"PADDLE_DISTRI_BACKEND": "gloo"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **output) as launcher:
        try:
            printed = launcher.communicate(timeout=240)[0]
        finally:
            # On this signal the launcher ends its ranks.
            with suppress(ProcessLookupError):
                launcher.send_signal(signal.SIGTERM)
    assert "Sparsity check passed: all 14" in printed, printed[-3000:]
    assert_saved_sparse(tmp_path)


@pytest.mark.parametrize(
    ("count", "config", "flags"),
    [
        (2, QUICKSTART, {"dataloader_num_workers": 1}),
        (2, QUICKSTART, {"sharding": "stage2"}),
        (2, QUICKSTART, {"sharding": "stage3"}),
        (2, CONFIGS / "cpu/tensor_parallel.json", {"sequence_parallel": True, "use_fused_rms_norm": True}),
        (2, CONFIGS / "cpu/pipeline_parallel.json", {}),
        (2, CONFIGS / "cpu/auto_parallel.json", {}),
        (1, QUICKSTART, {"enable_auto_parallel": True}),
        (
            2,
            QUICKSTART,
            {"enable_auto_parallel": True, "sharding": "stage1", "gradient_accumulation_steps": 2},
        ),
        (4, QUICKSTART, TENSOR | OVERLAP),
        (4, QUICKSTART, TENSOR | PIPELINE),
    ],
    ids=lambda value: getattr(value, "stem", str(value)),
)
@pytest.mark.exhaustive(cases="4-.*|.*stage.*|2-pipeline.*|2-.*enable_auto_parallel.*")
def test_trains_resumes_and_continues_in_each_mode(count, config, flags, tmp_path):
    def run(**more):
        return on_ranks(count, run_example, "run_pretrain", config, **SMALL | flags | more, device="cpu")[0]

    first = run(output_dir=tmp_path)
    assert first["asp_pruned_weights"] == 14
    assert_saved_sparse(tmp_path)
    resumed = run(output_dir=tmp_path / "again", resume_from_checkpoint=tmp_path / "checkpoint-4")
    assert resumed["eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-6)
    loaded = run(output_dir=tmp_path, do_train=False)
    assert loaded["eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-5)
