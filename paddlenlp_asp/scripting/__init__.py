"""The parts of the example scripts, for those who copy them. Only the names listed here are public."""

from ..errors import require_paddle, short_errors

require_paddle()

from ..config import flag
from ..models.config import load_config, new_model
from ..models.tokenizer import copy_tokenizer, load_tokenizer
from .arguments import is_set, parse_arguments
from .corpus import Corpus
from .labelled import Example, read_labelled_dataset, read_labelled_files
from .launch import check_same_model, checkpoint_to_resume, model_to_evaluate, report_sparsity, set_up

__all__ = [
    "Corpus",
    "Example",
    "check_same_model",
    "checkpoint_to_resume",
    "copy_tokenizer",
    "flag",
    "is_set",
    "load_config",
    "load_tokenizer",
    "model_to_evaluate",
    "new_model",
    "parse_arguments",
    "read_labelled_dataset",
    "read_labelled_files",
    "report_sparsity",
    "set_up",
    "short_errors",
]
