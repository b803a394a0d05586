import ast
import pkgutil
import subprocess
import sys
from importlib.util import resolve_name

import pytest

import paddlenlp_asp
from tests.support import ROOT

PACKAGE = ROOT / "paddlenlp_asp"
# A module imports only from its own layer and from earlier ones. LoRA's files stand in two layers: pruning
# applies their patches, and they use its masks.
PLUGIN = ["errors", "files", "texts", "masks", "config", "metadata", "runtime", "patches", "cpu_backend"]
PLUGIN += ["parallel", "storage", "pruning", "models", "tasks", "scoring", "training", "integrations"]
COMMANDS = ["command_line", "data", "formats", "workflows", "cli"]
LAYERS = [*PLUGIN, *COMMANDS, "scripting"]
LORA_ABOVE_MODELS = ("lora.merging", "lora.pruned_base")


def python(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, cwd=ROOT
    )


def test_every_public_name_loads():
    assert all(callable(getattr(paddlenlp_asp, name)) for name in paddlenlp_asp.__all__)


def imports():
    """Yield each module of the package with each name that it imports, both in full."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((".".join(parts), f"{source}.{alias.name}") for alias in node.names)


def layer(name):
    """Return the layer of a name in the package, or None for the package's own names."""
    inner = name.removeprefix("paddlenlp_asp.")
    if inner.startswith("lora."):
        return "models" if inner.startswith(LORA_ABOVE_MODELS) else "pruning"
    top = inner.partition(".")[0]
    return None if top.startswith("__") or top in paddlenlp_asp.__all__ else top


def test_imports_point_one_way():
    pairs = [(module, name) for module, name in imports() if name.startswith("paddlenlp_asp.")]
    assert len(pairs) > 500
    for module, name in pairs:
        if layer(module) and layer(name):
            assert LAYERS.index(layer(name)) <= LAYERS.index(layer(module)), f"{module} imports {name}"


def test_the_callback_loads_the_plugin_and_no_command():
    done = python("""
import sys
from paddlenlp_asp import ASPAutoTrainer, ASPCallback, ASPTrainer, ASPTrainingArguments
print(*(name for name in sys.modules if name.startswith("paddlenlp_asp.")))
""")
    loaded = set(map(layer, done.stdout.split()))
    assert {"training", "integrations"} <= loaded <= {*PLUGIN, "lora"}, done.stderr


def test_the_plugin_loads_no_library_of_metrics():
    # PaddleNLP's Trainer imports both by itself, so they are taken away after it.
    done = python("""
import sys, paddlenlp.trainer, paddlenlp.peft, paddlenlp.transformers
for name in list(sys.modules):
    if name.partition(".")[0] in ("sklearn", "seqeval"):
        sys.modules[name] = None
sys.modules["sklearn"] = sys.modules["seqeval"] = None
from paddlenlp_asp import ASPAutoTrainer, ASPCallback, ASPTrainer, ASPTrainingArguments
""")
    assert done.returncode == 0, done.stderr


def test_what_serves_a_loop_of_your_own_imports_no_trainer():
    core = ("masks", "pruning", "models", "tasks", "scoring", "training")
    for module, name in imports():
        if name.startswith("paddlenlp.trainer"):
            assert module.split(".")[1] not in core, f"{module} imports {name}"


def test_every_imported_type_exists():
    # mypy does not follow Paddle's imports, and those under TYPE_CHECKING never run.
    for name in {name for _, name in imports() if name.startswith(("paddle.", "paddlenlp."))}:
        pkgutil.resolve_name(name)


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


def test_another_paddle_or_paddlenlp_is_an_error_at_each_entrance():
    done = python("""
import sys, paddle, paddlenlp

def entrance(code):
    for name in [name for name in sys.modules if name.startswith("paddlenlp_asp")]:
        del sys.modules[name]
    try:
        exec(code)
    except ValueError as error:
        return str(error)
    except SystemExit as error:
        return f"status {error.code}"
    return "ok"

for paddle.__version__ in ("3.3.0", "3.3.2.post1", "3.4.0", "3.30.0", "3.3.0.dev20251201", "0.0.0"):
    print(entrance("from paddlenlp_asp import ASPCallback").split(". ")[0].split()[-1])
paddle.__version__ = "3.3.1"
paddlenlp.__version__ = "3.0.0b4.post20270101"
for name in ("ASPTrainer", "ASPTrainingArguments", "ASPAutoTrainer", "decorate", "distributed_optimizer",
             "prune_model", "load_pretrained", "enable_cpu_parallel"):
    assert "Install paddlenlp==3.0.0b4" in entrance(f"from paddlenlp_asp import {name}"), name
print(entrance("import paddlenlp_asp.scripting"))
print(entrance("from paddlenlp_asp.workflows.paddle_state import *; using_paddle().__enter__()").split()[-1])
""")
    versions = ["ok", "ok", "3.4.0", "3.30.0", "3.3.0.dev20251201", "0.0.0"]
    assert done.stdout.splitlines() == [*versions, "status 2", "paddlenlp==3.0.0b4."], done.stderr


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
