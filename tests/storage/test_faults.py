import json
import resource
import shutil
import signal

import paddle
import pytest
from paddle import distributed
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPCallback, ASPError
from paddlenlp_asp.storage.discovery import last_complete_checkpoint
from paddlenlp_asp.storage.staging import Staging
from tests.parallel import job
from tests.parallel.checks import TENSOR, assert_equals_one_process, one_process
from tests.ranks import on_ranks
from tests.storage.kills import kill_and_resume
from tests.support import assert_same, llama, trainer_for, weights

pytestmark = pytest.mark.slow
SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.exhaustive(cases="1|3")
def test_a_killed_run_goes_on_from_the_last_complete_checkpoint(seed, tmp_path):
    assert kill_and_resume(seed, tmp_path) in (0, 2, 4, 6)


class DiskFillsUp(TrainerCallback):
    """Past this limit a write fails in the kernel, as on a full disk."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4 and distributed.get_rank() == args.world_size - 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))


def train_until_full(folder, flags):
    try:
        job.train(folder, callbacks=[DiskFillsUp], **flags | SAVING, save_total_limit=1)
    except OSError as error:
        return str(error)


@pytest.mark.parametrize(
    ("count", "flags", "file"),
    [
        (1, {}, "model-00001-of-00001.safetensors"),
        (1, {"unified_checkpoint": False}, "model_state.pdparams"),
        (2, TENSOR, "model-00002-of-00002.safetensors"),
        (2, TENSOR | {"unified_checkpoint_config": "async_save"}, "model-00002-of-00002.safetensors"),
    ],
)
@pytest.mark.exhaustive(cases="2-flags3.*")
def test_a_full_disk_names_the_file_and_spares_the_last_checkpoint(count, flags, file, tmp_path):
    for message in on_ranks(count, train_until_full, tmp_path, flags):
        assert f"checkpoint-4/{file}" in message
        assert "File too large" in message
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert_equals_one_process(
        on_ranks(count, job.train, tmp_path, resume=True, **flags), one_process(), flags, resumed_at=2
    )


@pytest.fixture(params=[True, False], ids=["unified", "pdparams"])
def run(request, tmp_path):
    def trainer(**flags):
        return trainer_for(
            llama(), tmp_path, [ASPCallback], unified_checkpoint=request.param, **SAVING | flags
        )

    first = trainer()
    first.train()
    return trainer, weights(first.model)


def test_any_truncated_file_is_named(run, tmp_path):
    files = [path for path in (tmp_path / "checkpoint-6").iterdir() if path.stat().st_size > 1]
    for path in (path for path in files if path.name not in ("training_args.bin", "generation_config.json")):
        full = path.read_bytes()
        path.write_bytes(full[: len(full) // 2])
        with pytest.raises(ASPError, match=path.name):
            run[0]().train(resume_from_checkpoint=True)
        path.write_bytes(full)
    assert len(files) > 5


@pytest.mark.parametrize("lost", ["model*[sm]", "optimizer*[nt]", "trainer_state.json"])
def test_a_checkpoint_that_another_tool_left_partial_is_passed_over(lost, run, tmp_path, log):
    trainer, final = run
    next((tmp_path / "checkpoint-6").glob(lost)).unlink()
    with pytest.raises(ASPError, match=r"checkpoint-6: it has no"):
        trainer().train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    again = trainer()
    again.train(resume_from_checkpoint=True)
    assert "Not resuming from" in log.text
    assert_same(weights(again.model), final)


def test_old_checkpoints_go_on_one_process_too_but_not_the_best(tmp_path):
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    flags = SAVING | worst | {"evaluation_strategy": "steps", "eval_steps": 2, "save_total_limit": 2}
    trainer_for(llama(), f"{tmp_path}/./", [ASPCallback], **flags, max_steps=2).train()
    trainer_for(llama(), tmp_path, [ASPCallback], **flags).train(resume_from_checkpoint=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "asp_results.json",
        "checkpoint-2",
        "checkpoint-6",
    ]
    state = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    assert (tmp_path / "checkpoint-2").samefile(state["best_model_checkpoint"])
    assert paddle.load(str(tmp_path / "checkpoint-6/training_args.bin")).output_dir == str(tmp_path)


def last_on_disks_of_their_own(folder):
    job.arguments(folder)
    disk = folder / f"disk{distributed.get_rank()}"
    staging = Staging(str(disk), "checkpoint-8")
    staging.begin()
    shutil.copytree(folder / "checkpoint-6", staging.folder, dirs_exist_ok=True)
    shutil.copytree(folder / "checkpoint-6", disk / "checkpoint-6")
    found = []
    for finishing in range(2):
        if distributed.get_rank() == finishing:
            staging.finish()
        found.append(last_complete_checkpoint(str(disk), with_optimizer=True)[-1])
    return found


def test_a_checkpoint_counts_only_when_every_machine_has_finished(tmp_path):
    trainer_for(llama(), tmp_path, [ASPCallback], **SAVING).train()
    assert on_ranks(2, last_on_disks_of_their_own, tmp_path) == [["6", "8"]] * 2
