"""What release a4d7ad1 stored, and how a release's interface is described. The tests compare with both.

`data/` was written by copying this folder into a checkout of that commit, and running there
`python -m tests.released.record`. A later release adds a folder of its own, and never rewrites this one.
"""

import argparse
import dataclasses
import inspect
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import TrainingArguments

import paddlenlp_asp
from paddlenlp_asp import ASPTrainer, ASPTrainingArguments, cli, prune_model, scripting
from tests.support import VOCABULARY, example, fresh_names, llama, trainer_for, weights

DATA = Path(__file__).parent / "data"
RECIPES = {
    "fixed": {"asp_exclude": ["*o_proj*"]},
    "sr_ste": {"asp_recipe": "sr_ste", "asp_decay": 50},
    "distilled": {"asp_distill": True, "asp_start_step": 1},
    "lora": {},
}
RUNS = [*(f"{recipe}-{kind}" for recipe in RECIPES for kind in ("unified", "pdparams")), "sr_ste-plain"]


class WithoutConfig(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCABULARY, 8)
        self.out_proj = paddle.nn.Linear(8, VOCABULARY)

    def forward(self, input_ids, labels):
        logits = self.out_proj(self.embedding(input_ids))
        return paddle.nn.functional.cross_entropy(logits, labels), logits


def small_llama():
    return llama(hidden_size=8, intermediate_size=8, num_hidden_layers=1)


def trainer_of(run, folder):
    recipe, kind = run.split("-")
    fresh_names(0)
    model = WithoutConfig() if kind == "plain" else small_llama()
    if recipe == "lora":
        prune_model(model)
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2))
    flags = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "logging_dir": "logs"}
    flags |= RECIPES[recipe] | {"asp": True, "unified_checkpoint": kind == "unified"}
    return trainer_for(model, folder, classes=(ASPTrainer, ASPTrainingArguments), **flags)


def interface():
    """For each public name, its parameters, flags or options in order, each with its default."""
    found = {}
    for module in (paddlenlp_asp, scripting):
        for name in dir(module):
            if name.startswith("_") or not callable(getattr(module, name)):
                continue
            found[f"{module.__name__}.{name}"] = _parameters(getattr(module, name))
    found["Corpus.split"] = _parameters(scripting.Corpus.split)
    found["Corpus.build_tokenizer"] = _parameters(scripting.Corpus.build_tokenizer)
    for script in ("run_pretrain", "finetune_bert"):
        classes = [cls for cls in vars(example(script)).values() if dataclasses.is_dataclass(cls)]
        found[script] = {name: default for cls in classes for name, default in _parameters(cls).items()}
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.return_value = None, []
        cli.parse([])
    for command, parser in parse.call_args.args[0]._actions[-1].choices.items():
        found[f"paddlenlp-asp {command}"] = {
            action.dest: repr((action.default, action.nargs, action.required)) for action in parser._actions
        }
    return found


def _parameters(function):
    if function is paddlenlp_asp.ASPError:
        return {}
    stock = inspect.signature(TrainingArguments).parameters if dataclasses.is_dataclass(function) else {}
    return {
        name: parameter.kind.name if parameter.default is parameter.empty else repr(parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in stock or parameter.default != stock[name].default
    }


def main():
    DATA.mkdir()
    os.chdir(DATA)
    for run in RUNS:
        trainer = trainer_of(run, "out")
        trainer.train()
        shutil.move("out/checkpoint-2", run)
        np.savez_compressed(f"{run}.npz", **weights(trainer.model))
        if run == "lora-pdparams":
            trainer.model.save_pretrained("adapter")
            trainer.model.merge()
            np.savez_compressed("adapter.npz", **weights(trainer.model.restore_original_model()))
        shutil.rmtree("out")
    auto = paddlenlp_asp.ASPAutoTrainingArguments("out", asp=True, logging_dir="logs", device="cpu")
    paddle.save(auto, "auto_training_args.bin")


if __name__ == "__main__":
    main()
