import ast
import subprocess
import sys

import paddlenlp_asp
from tests.support import ROOT


def python(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, cwd=ROOT
    )


def test_every_public_name_loads():
    assert all(callable(getattr(paddlenlp_asp, name)) for name in paddlenlp_asp.__all__)


def test_imports_point_one_way():
    layers = [
        "errors",
        "files",
        "masks",
        "upstream",
        "parallel",
        "pruning",
        "inputs",
        "checkpoint",
        "training",
        "scripting",
        "cli",
    ]
    package = ROOT / "paddlenlp_asp"
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())) if parts[0] in layers else ():
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                assert layers.index(node.module.partition(".")[0]) <= layers.index(parts[0]), path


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
