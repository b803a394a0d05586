"""Ranks that write one file at the same time can leave a mixture of their texts."""

import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import safetensors.numpy

from paddlenlp_asp.runtime.patching import wrap
from tests.examples.test_run_pretrain import QUICKSTART, TINY
from tests.parallel.checks import OVERLAP, PIPELINE, STAGE1, TENSOR
from tests.ranks import on_ranks
from tests.support import run_example

pytestmark = pytest.mark.slow
AUTO = {"enable_auto_parallel": True}
DISTILLED = {"asp_distill": True, "asp_start_step": 1}
MODES = {
    "data": DISTILLED,
    "tensor": TENSOR | DISTILLED,
    "tensor, not unified": TENSOR | {"unified_checkpoint": False},
    "pipeline": PIPELINE,
    "stage1, sharded model": STAGE1 | {"unified_checkpoint": False, "save_sharded_model": True},
    "split_param, async": OVERLAP | {"unified_checkpoint_config": "async_save"},
    "stage2": {"sharding": "stage2"},
    "stage3": {"sharding": "stage3"},
    "semi-auto, data": AUTO,
    "semi-auto, tensor, fp16": AUTO | TENSOR | {"fp16": True, "scale_loss": 8},
}


def files_written(output, flags):
    """Run the pretraining script, and return what this rank wrote, by the files' final names."""
    written = set()

    def note_open(event, args):
        if event == "open" and isinstance(args[0], (str, Path)) and args[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(str(args[0]))

    def note_safetensors(write, tensors, path, **kwargs):
        written.add(str(path))
        return write(tensors, path, **kwargs)

    # Each rank is the first of its machine, and the machines share a disk.
    os.environ["PADDLE_RANK_IN_NODE"] = "0"
    sys.addaudithook(note_open)
    wrap(safetensors.numpy, "serialize_file", note_safetensors)
    short = {"max_steps": 2, "save_steps": 2, "logging_steps": 2, "device": "cpu"}
    run_example("run_pretrain", QUICKSTART, **TINY | short | flags, output_dir=output)
    return {re.sub(r"/\.saving(-model-\w+/new)?/", "/", path).replace(".draft", ".stage") for path in written}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exhaustive(cases=".*not unified|data|stage.*|.*fp16")
def test_every_file_has_one_writer(mode, tmp_path):
    writers = defaultdict(list)
    for rank, paths in enumerate(on_ranks(2, files_written, tmp_path / "out", MODES[mode])):
        for path in paths:
            writers[path].append(rank)
    files = [
        path for path in (tmp_path / "out").rglob("*") if path.is_file() and "data_cache" not in path.parts
    ]
    assert tmp_path / "out/checkpoint-2/trainer_state.json" in files
    assert {path: writers[str(path)] for path in files if len(writers[str(path)]) != 1} == {}


def save_on_own_disk(folder, flags):
    os.environ["PADDLE_RANK_IN_NODE"] = "0"
    short = {"max_steps": 2, "save_steps": 2, "device": "cpu"}
    disk = folder / os.environ["PADDLE_TRAINER_ID"]
    run_example("run_pretrain", QUICKSTART, **TINY | short | flags, output_dir=disk)


@pytest.mark.parametrize(
    ("flags", "file"), [(AUTO, "trainer_state.json"), (DISTILLED, "asp_teacher.safetensors")], ids=str
)
def test_machines_with_disks_of_their_own_each_get_the_shared_files(flags, file, tmp_path):
    on_ranks(2, save_on_own_disk, tmp_path, flags)
    assert len(list(tmp_path.glob(f"[01]/checkpoint-2/{file}"))) == 2
