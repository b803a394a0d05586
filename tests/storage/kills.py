"""Kills a rank at a seeded moment around a checkpoint or a final save, then starts again.

The full set: python -m tests.storage.kills [COUNT]
"""

import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from paddle import distributed
from paddlenlp.trainer import TrainerCallback, get_last_checkpoint
from paddlenlp.transformers import BertTokenizer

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
PICKLE = {"unified_checkpoint": False}
# The ranks, and the flags of the old save and of the new.
FINAL_MODES = [(1, {}, {}), (1, PICKLE, PICKLE), (1, {}, PICKLE), (2, TENSOR, TENSOR), (1, PICKLE, {})]
_EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.listdir", "os.scandir")
_EVENTS += ("os.link", "os.symlink")


def die_at(moment, folder, seen):
    """Kill this process at one of its file operations in `folder`, counted from now into `seen`."""

    def count(event, args):
        # Removing a tree goes by names relative to an open folder.
        in_folder = any(str(path).startswith(str(folder)) for path in args[:2])
        if event in _EVENTS and (in_folder or event in ("os.remove", "os.rmdir")):
            seen.append(event)
            if len(seen) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def train_until_killed(folder, flags, victim, moment):
    """The moments are counted from the second save, and the kill comes before the last one.

    The slower rank commits a checkpoint, so a rank may have fewer moments than it had in another run.
    """
    seen = []

    class Arm(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4 and distributed.get_rank() == victim:
                die_at(moment, folder, seen)
            if state.global_step == RUN["max_steps"] and distributed.get_rank() == victim and moment:
                os.kill(os.getpid(), signal.SIGKILL)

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
    assert_equals_one_process(results, one_process(**RUN), flags, resumed_at=step)
    assert sorted(path.name for path in folder.iterdir()) == ["asp_results.json", "checkpoint-8"]
    return step


def names(checkpoint):
    return sorted(path.name for path in checkpoint.iterdir() if not path.name.startswith("."))


def save_until_killed(folder, flags, words, victim=None, moment=None):
    """Save a model whose tokenizer, config and weights all depend on `words`."""
    trainer = job.make_trainer(folder, "flags", {"vocab_size": 32 + 8 * len(words)}, [], dict(flags))[0]
    with tempfile.NamedTemporaryFile("w") as vocabulary:
        print("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, sep="\n", file=vocabulary, flush=True)
        trainer.tokenizer, seen = BertTokenizer(vocabulary.name), []
        if victim in (distributed.get_rank(), "all"):
            die_at(moment, folder, seen)
        trainer.save_model()
        return len(seen)


def model_in(folder):
    """What a reader of the folder finds. The arguments name the folder, and so are left out."""
    files = (path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    return {path.name: path.read_bytes() for path in files if path.name != "training_args.bin"}


def kill_final_saves(mode, seeds, folder):
    """Returns, for each seed, whether the old model or the new one was left."""
    count, old_flags, flags = FINAL_MODES[mode]
    on_ranks(count, save_until_killed, folder / "old", old_flags, ["old"])
    reference = shutil.copytree(folder / "old", folder / "new")
    moments = on_ranks(count, save_until_killed, reference, flags, ["new", "words"], "all")
    old, new = model_in(folder / "old"), model_in(reference)
    runs = [shutil.copytree(folder / "old", folder / str(seed)) for seed in seeds]
    for seed, run in zip(seeds, runs, strict=True):
        victim = (rng := random.Random(f"{mode} {seed}")).randrange(count)
        with pytest.raises(RankError, match=r"died|raised"):
            on_ranks(
                count,
                save_until_killed,
                run,
                flags,
                ["new", "words"],
                victim,
                rng.randint(1, moments[victim]),
            )
    left = list(map(model_in, runs))
    assert old != new and all(model in (old, new) for model in left)
    on_ranks(count, save_in_each, runs, flags)
    for run in runs:
        assert model_in(run) == new
        assert not [path for path in run.iterdir() if path.is_symlink() or path.name.startswith(".saving")]
    return ["old" if model == old else "new" for model in left]


def save_in_each(folders, flags):
    for folder in folders:
        save_until_killed(folder, flags, ["new", "words"])


if __name__ == "__main__":
    from tests.storage import kills  # ranks find a function by its module's name

    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 20):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            step = kills.kill_and_resume(seed, Path(first))
            (model,) = kills.kill_final_saves(seed % len(FINAL_MODES), [seed], Path(second))
        print(f"seed {seed}: went on from step {step}; the final save left the {model} model", flush=True)
