"""A flag that a script accepts is honoured or rejected, never ignored."""

import dataclasses
import re
from pathlib import Path

import paddlenlp
import pytest
from paddlenlp.transformers.configuration_utils import LlmMetaConfig

from paddlenlp_asp import ASPError
from paddlenlp_asp.config import ASPConfig
from paddlenlp_asp.scripting import parse_arguments
from tests.support import ROOT, example, run_example

SCRIPTS = {
    "finetune_bert": (
        ["ClassifierArguments", "FinetuningArguments"],
        {"model_name_or_path": "m", "train_file": "t"},
    ),
    "run_pretrain": (
        ["ModelArguments", "DataArguments", "PretrainingArguments"],
        {"input_dir": "builtin:pydoc"},
    ),
    "run_finetune": (
        ["TuningArguments", "InstructionArguments"],
        {"model_name_or_path": "m", "dataset_name_or_path": "builtin:pydoc"},
    ),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_flag_is_read_or_else_rejected(script, tmp_path):
    folders = Path(paddlenlp.__file__).with_name("trainer"), ROOT / "paddlenlp_asp"
    files = [ROOT / f"examples/{script}.py", *(path for folder in folders for path in folder.rglob("*.py"))]
    source = "".join(path.read_text() for path in files if "compress" not in path.name)
    read = set(re.findall(r"(?:args|self|task)\.(?=(\w+))", source)) | set(
        re.findall(r'getattr\(\S+, "(\w+)"', source)
    )
    # These go by their names into the settings of the model or of pruning.
    read |= {
        *LlmMetaConfig._get_defaults(),
        *(f"asp_{field.name}" for field in dataclasses.fields(ASPConfig)),
    }
    read |= example("run_pretrain").ModelArguments.__dataclass_fields__.keys() - {"continue_training"}
    classes = [getattr(example(script), name) for name in SCRIPTS[script][0]]
    unread = [field for cls in classes for field in dataclasses.fields(cls) if field.name not in read]
    assert "do_export" in [field.name for field in unread]
    for field in unread:
        # The parser reads the first. The second is true of the cache whatever it says.
        if field.name in ("verbose", "share_folder"):
            continue
        other = not field.default if isinstance(field.default, bool) else field.default * 2
        with pytest.raises(ASPError, match=field.name):
            parse_arguments(*classes, argv=[f"--output_dir={tmp_path}", f"--{field.name}={other}"])


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("finetune_bert", {"do_predict": True}, "--test_file together"),
        ("finetune_bert", {"test_file": "t"}, "--test_file together"),
        ("finetune_bert", {"early_stopping_patience": 2}, "give --validation_file"),
        ("finetune_bert", {"dataset_config_name": "sst2"}, "needs dataset_name"),
        ("run_pretrain", {"metric_for_best_model": "f1"}, "choose from loss, accuracy"),
        ("run_pretrain", {"decay_steps": 5, "lr_scheduler_type": "constant"}, "decay_steps needs"),
        ("run_finetune", {"lora_rank": 4}, "give --lora true"),
        ("run_finetune", {"do_predict": True}, "has no test.json"),
    ],
)
def test_a_flag_that_lacks_its_partner_is_rejected(script, flags, message, tmp_path):
    with pytest.raises(ASPError, match=message):
        run_example(script, output_dir=tmp_path, **SCRIPTS[script][1] | flags)


def test_examples_are_short():
    # The one for PyTorch cannot import this package, so it holds all of its own code.
    scripts = [path for path in ROOT.glob("examples/*.py") if path.name != "torch_sparse.py"]
    assert [path.name for path in scripts if path.read_text().count("\n") > 120] == []


@pytest.mark.parametrize(
    "flags", [[], ["--evaluation_strategy=epoch"], ["--eval_steps=7"], ["--evaluation_strategy=steps"]]
)
def test_a_metric_for_the_best_model_has_that_model_saved_and_loaded(flags, tmp_path):
    argv = [f"--output_dir={tmp_path}", "--metric_for_best_model=f1", *flags]
    (args,) = parse_arguments(example("finetune_bert").FinetuningArguments, argv=argv)
    assert args.load_best_model_at_end and args.save_strategy == args.evaluation_strategy
    assert args.eval_steps in (None, args.save_steps)
