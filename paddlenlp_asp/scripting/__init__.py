"""The parts of the example scripts, for those who copy them. Only the names listed here are public.

They are imported on first use, so that `check_command_line` can run before Paddle is imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import require_paddle

if TYPE_CHECKING:
    from ..config import flag as flag
    from ..errors import short_errors as short_errors
    from ..integrations.paddlenlp.output_dir import claim_output_dir as claim_output_dir
    from ..models.config import load_config as load_config
    from ..models.config import longest_input as longest_input
    from ..models.config import new_model as new_model
    from ..models.tokenizer import copy_tokenizer as copy_tokenizer
    from ..models.tokenizer import load_tokenizer as load_tokenizer
    from .arguments import is_set as is_set
    from .arguments import parse_arguments as parse_arguments
    from .corpus import Corpus as Corpus
    from .early import check_command_line as check_command_line
    from .heads import load_classifier as load_classifier
    from .inputs import check_same_inputs as check_same_inputs
    from .labelled import Example as Example
    from .labelled import read_labelled_dataset as read_labelled_dataset
    from .labelled import read_labelled_files as read_labelled_files
    from .launch import check_same_model as check_same_model
    from .launch import checkpoint_to_resume as checkpoint_to_resume
    from .launch import model_to_evaluate as model_to_evaluate
    from .launch import report_sparsity as report_sparsity
    from .launch import set_up as set_up

_NAMES = {
    "..config": ["flag"],
    "..errors": ["short_errors"],
    "..integrations.paddlenlp.output_dir": ["claim_output_dir"],
    "..models.config": ["load_config", "longest_input", "new_model"],
    "..models.tokenizer": ["copy_tokenizer", "load_tokenizer"],
    ".arguments": ["is_set", "parse_arguments"],
    ".corpus": ["Corpus"],
    ".early": ["check_command_line"],
    ".heads": ["load_classifier"],
    ".inputs": ["check_same_inputs"],
    ".labelled": ["Example", "read_labelled_dataset", "read_labelled_files"],
    ".launch": ["check_same_model", "checkpoint_to_resume", "model_to_evaluate", "report_sparsity", "set_up"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_paddle()
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
