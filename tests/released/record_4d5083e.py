"""Unfinished runs of release 4d5083e, which the tests finish and compare with what that release made of them.

`data/4d5083e/` was written by copying this file into a checkout of that commit, and running there
`python -m tests.released.record_4d5083e`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from paddlenlp.peft import LoRAConfig, LoRAModel

from paddlenlp_asp import ASPCallback, ASPTrainer, ASPTrainingArguments, load_pretrained
from paddlenlp_asp.cli import main
from tests.released.record import small_llama
from tests.support import fresh_names, trainer_for, weights
from tests.workflows.support import WORDS, build, save

DATA = Path(__file__).parent / "data/4d5083e"
RUNS = {
    "dense-phase": {"asp_start_step": 3},
    "dense-phase-wanda": {"asp_start_step": 3, "asp_method": "wanda"},
    "lora-dense-base": None,
}


def trainer_of(run, folder):
    flags = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "logging_dir": "logs", "size": 200}
    if RUNS[run] is None:
        model = LoRAModel(small_llama(), LoRAConfig(target_modules=[".*_proj"], r=2))
        return trainer_for(model, folder, [ASPCallback], **flags)
    classes = ASPTrainer, ASPTrainingArguments
    return trainer_for(small_llama(), folder, classes=classes, asp=True, **flags | RUNS[run])


def recover(suffix=".txt"):
    """Runs in the current folder, which has the two models. That release read both kinds of file alike."""
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice(WORDS[5:], 5)) for _ in range(60)]
    records = (json.dumps({"query": "a model", "text": line}) for line in lines)
    Path(f"text{suffix}").write_text("\n".join(lines if suffix == ".txt" else records))
    fresh_names(0)
    words = f"pruned --teacher dense --train_file text{suffix} --batch_tokens 64 --max_steps 4 --save_steps 2"
    assert main(["recover", *words.split(), "--output_dir", "recovered"]) == 0
    return load_pretrained("recovered/checkpoint-4")[0]


def record():
    os.chdir(tempfile.mkdtemp())
    for run in RUNS:
        (trainer := trainer_of(run, run)).train()
        shutil.copytree(f"{run}/checkpoint-2", DATA / run)
        np.savez(DATA / f"{run}.npz", **weights(trainer.model))
    for name in ("dense", "pruned"):
        model = build("BertModel", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
        save(model, Path(name), pruned=name == "pruned", tokenizer=True)
        shutil.copytree(name, DATA / "recover" / name)
    with mock.patch.object(ASPTrainer.__mro__[1], "_rotate_checkpoints"):
        recover()
    shutil.copytree("recovered/checkpoint-2", DATA / "recover/recovered/checkpoint-2")


if __name__ == "__main__":
    record()
