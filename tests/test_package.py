import ast
import re
import subprocess
import sys

import pytest

import paddlenlp_asp
from tests.support import ROOT

PACKAGE = ROOT / "paddlenlp_asp"
# A module imports only from its own layer and from earlier ones.
LAYERS = [
    "errors",
    "files",
    "texts",
    "masks",
    "config",
    "metadata",
    "runtime",
    "patches",
    "cpu_backend",
    "parallel",
]
LAYERS += ["storage", "pruning", "models", "tasks", "scoring", "training", "integrations", "data"]
LAYERS += ["formats", "workflows", "cli", "scripting"]


def python(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, cwd=ROOT
    )


def test_every_public_name_loads():
    assert all(callable(getattr(paddlenlp_asp, name)) for name in paddlenlp_asp.__all__)


def nodes(*kinds):
    """Yield each syntax node of one of these kinds in the package, with its module's dotted path."""
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        yield from (
            (module, node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)
        )


def top_level(module):
    return module.partition(".")[0]


def test_imports_point_one_way():
    for module, node in nodes(ast.ImportFrom):
        imported = node.module or node.names[0].name
        if (
            node.level == module.count(".") + 1
            and not module.startswith(("__", "cli", "lora"))
            and top_level(imported) != "lora"
        ):
            assert LAYERS.index(top_level(imported)) <= LAYERS.index(top_level(module)), module


def test_the_core_imports_no_trainer():
    users = {
        top_level(module)
        for module, node in nodes(ast.ImportFrom)
        if (node.module or "").startswith("paddlenlp.trainer")
    }
    assert users == {
        "patches",
        "integrations",
        "scripting",
        "runtime",
        "parallel",
        "storage",
        "lora",
        "workflows",
    }


def test_without_paddle_masks_work_and_the_error_says_what_to_install():
    done = python("""
import runpy, sys
sys.modules["paddle"] = None
from paddlenlp_asp import create_mask
print(create_mask([1, 2, 3, 4]).tolist())
runpy.run_path("examples/run_pretrain.py")
""")
    assert done.stdout == "[False, False, True, True]\n"
    assert "pip install 'paddlepaddle==3.3.*'" in done.stderr.splitlines()[-1]


def test_importing_patches_nothing():
    done = python("""
import paddle, paddlenlp.trainer, paddlenlp_asp
owners = [paddlenlp.trainer.Trainer, paddle.optimizer.Optimizer, paddle.Tensor,
          paddle.base.core.ProcessGroupGloo]
before = [dict(vars(owner)) for owner in owners]
from paddlenlp_asp import *
import paddlenlp_asp.scripting
print(before == [dict(vars(owner)) for owner in owners])
""")
    assert done.stdout == "True\n", done.stderr


@pytest.mark.slow
def test_a_dense_model_leaves_the_lora_classes_alone(tmp_path):
    done = python(f"""
import inspect
from paddlenlp.peft.lora import LoRALinear, LoRAModel
from paddlenlp_asp import load_pretrained, prune_model
from tests.support import llama
llama().save_pretrained({str(tmp_path)!r})
def classes(): return dict(vars(LoRAModel)), dict(vars(LoRALinear))
before = classes()
model = load_pretrained({str(tmp_path)!r})[0]
print(classes() == before)
prune_model(model)
print(classes() == before, type(inspect.getattr_static(LoRAModel, "from_pretrained")).__name__)
""")
    assert done.stdout == "True\nFalse classmethod\n", done.stderr


def test_only_the_commands_import_argparse_and_nothing_imports_scripting():
    for module, node in nodes(ast.Import, ast.ImportFrom):
        if re.search(r"\b(argparse|scripting)\b", ast.unparse(node)):
            assert top_level(module) == "cli", module
