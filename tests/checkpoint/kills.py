"""Kills a rank at a seeded moment around a save, then starts again.

The full set: python -m tests.checkpoint.kills [COUNT]
"""

import os
import random
import signal
import sys
import tempfile
from pathlib import Path

from paddle import distributed
from paddlenlp.trainer import TrainerCallback, get_last_checkpoint

from tests.parallel import job
from tests.parallel.checks import OVERLAP, TENSOR, assert_equals_one_process, one_process
from tests.ranks import RankError, on_ranks

RUN = {"max_steps": 8}
SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
MODES = [
    TENSOR,
    TENSOR | {"unified_checkpoint_config": "async_save"},
    OVERLAP,
    TENSOR | {"unified_checkpoint": False},
]
_EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.listdir", "os.scandir")


def train_until_killed(folder, flags, victim, moment):
    """A moment is one of the victim's file operations in `folder`, counted from the second save."""
    seen = []

    def count(event, args):
        # Removing a tree goes by names relative to an open folder.
        if event in _EVENTS and (str(args[0]).startswith(str(folder)) or event in ("os.remove", "os.rmdir")):
            seen.append(event)
            if len(seen) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    class Arm(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4 and distributed.get_rank() == victim:
                sys.addaudithook(count)

    job.train(folder, callbacks=[Arm], **flags | RUN | SAVING)
    return len(seen)


def kill_and_resume(seed, folder):
    """Returns the step from which the run went on."""
    rng, flags = random.Random(seed), MODES[seed % len(MODES)]
    victim = rng.randrange(2)
    moments = on_ranks(2, train_until_killed, folder / "count", flags, victim, None)[victim]
    folder = folder / "run"
    try:
        on_ranks(2, train_until_killed, folder, flags, victim, rng.randint(1, moments * 2 // 3))
    except RankError:
        assert not (folder / "checkpoint-8").exists()
    else:
        raise AssertionError("No rank was killed.")
    # Whatever has a checkpoint's name is complete, so PaddleNLP's own search is safe too.
    for checkpoint in folder.glob("checkpoint-*"):
        assert names(checkpoint) == names(folder.parent / "count/checkpoint-8"), checkpoint
    last = get_last_checkpoint(str(folder))
    step = int(last.rpartition("-")[2]) if last else 0
    assert step or "async_save" in flags.values()
    results = on_ranks(2, job.train, folder, resume=bool(step), **flags | RUN | SAVING)
    assert min(results[0].sparse_at_forward) == step
    assert_equals_one_process(results, one_process(**RUN), flags)
    assert [path.name for path in folder.iterdir()] == ["checkpoint-8"]
    return step


def names(checkpoint):
    return sorted(path.name for path in checkpoint.iterdir() if not path.name.startswith("."))


if __name__ == "__main__":
    from tests.checkpoint import kills  # ranks find a function by its module's name

    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 20):
        with tempfile.TemporaryDirectory() as scratch:
            print(f"seed {seed}: went on from step {kills.kill_and_resume(seed, Path(scratch))}", flush=True)
