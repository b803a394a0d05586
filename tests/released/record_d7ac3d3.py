"""The interface of release d7ac3d3, and its unfinished runs that train dense, prune and retrain.

`data/d7ac3d3/` was written by copying this file into a checkout of that commit, and running there
`python -m tests.released.record_d7ac3d3`. Its `report.json` is from a run of `compress`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from paddlenlp_asp import ASPCallback, ASPTrainer, ASPTrainingArguments
from tests.released.record import interface, small_llama
from tests.support import fresh_names, trainer_for, weights

DATA = Path(__file__).parent / "data/d7ac3d3"
# By its name, the step of each run's checkpoint. Both runs prune after step 3, and end after step 9.
RUNS = {"dense-phase-flags": 2, "sparse-phase-callback": 6}


def trainer_of(run, folder):
    fresh_names(0)
    flags = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "logging_dir": "logs"}
    if run.endswith("callback"):
        return trainer_for(small_llama(), folder, [ASPCallback(recipe="retrain", method="wanda")], **flags)
    flags |= {"asp": True, "asp_recipe": "retrain", "asp_method": "wanda"}
    return trainer_for(small_llama(), folder, classes=(ASPTrainer, ASPTrainingArguments), **flags)


def record():
    DATA.mkdir(exist_ok=True)
    (DATA / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    os.chdir(tempfile.mkdtemp())
    for run, step in RUNS.items():
        trainer = trainer_of(run, run)
        trainer.train()
        shutil.copytree(f"{run}/checkpoint-{step}", DATA / run)
        np.savez(DATA / f"{run}.npz", **weights(trainer.model))


if __name__ == "__main__":
    record()
