"""The names and types of a script's settings, read from source code so that Paddle need not be imported."""

import ast
import re
from dataclasses import fields
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..config import ASPConfig

_TYPES = {
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "list[str]": list[str],
    "List[str]": list[str],
}


def declared_settings(script: Path) -> dict[str, Any]:
    """Return the type of each field in `script` and in the classes that it builds on. None is any type."""
    spec = find_spec("paddlenlp")
    assert spec and spec.origin
    upstream, text = Path(spec.origin).parent, script.read_text("utf-8")
    types = _TYPES | _enums(upstream / "trainer/trainer_utils.py")
    annotations = _fields(upstream / "trainer/training_args.py")
    # PaddleNLP declares these as text, and converts them later.
    annotations |= {"lr_scheduler_type": "SchedulerType", "optim": "OptimizerNames"}
    if "ASPAutoTrainingArguments" in text:
        annotations |= _fields(upstream / "trainer/auto_training_args.py")
    if "llmmetaclass" in text:
        annotations |= _model_switches(upstream / "transformers/configuration_utils.py")
    annotations |= _fields(Path(__file__).parents[1] / "integrations/paddlenlp/arguments.py")
    annotations |= {"asp": "bool"} | {
        f"asp_{field.name}": _flag_type(field.type) for field in fields(ASPConfig)
    }
    annotations |= _fields(script)
    return {name: types.get(_without_none(annotation)) for name, annotation in annotations.items()}


def _flag_type(setting_type: Any) -> str:
    if setting_type == tuple[str, ...]:
        return "list[str]"
    if setting_type == int | None:
        return "int"
    return setting_type.__name__ if setting_type in (bool, int, float) else "str"


def _without_none(annotation: str) -> str:
    return re.sub(r"^Optional\[(.*)\]$", r"\1", annotation).removesuffix(" | None")


def _classes(path: Path) -> list[ast.ClassDef]:
    return [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef)]


def _fields(path: Path) -> dict[str, str]:
    return {
        ast.unparse(node.target): ast.unparse(node.annotation)
        for cls in _classes(path)
        for node in cls.body
        if isinstance(node, ast.AnnAssign)
    }


def _enums(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for cls in _classes(path):
        if any(ast.unparse(base) == "ExplicitEnum" for base in cls.bases):
            values = [ast.literal_eval(node.value) for node in cls.body if isinstance(node, ast.Assign)]
            found[cls.name] = Enum(cls.name, {value: value for value in values})
    return found


def _model_switches(path: Path) -> dict[str, str]:
    """Read the tuples of name, type, default and help that `llmmetaclass` turns into fields."""
    (table,) = (cls for cls in _classes(path) if cls.name == "LlmMetaConfig")
    lists = [node.value for node in table.body if isinstance(node, ast.Assign)]
    rows = [row for rows in lists for row in ast.walk(rows) if isinstance(row, ast.Tuple)]
    return {ast.literal_eval(row.elts[0]): ast.unparse(row.elts[1]) for row in rows}
