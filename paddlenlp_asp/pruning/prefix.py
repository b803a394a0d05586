"""Prefix tuning on a pruned model.

A prefix holds attention values, so it fits only a model whose heads are in the basis that it was tuned in.
Pruning may rotate them. A prefix that is saved on a rotated model says so in its `prefix_config.json`.
"""

from pathlib import Path
from typing import Any

from paddlenlp.peft import PrefixConfig, PrefixModelForCausalLM

from ..errors import ASPError
from ..files import read_json, write_json
from ..metadata import is_rotated
from ..patches.lora import Around
from ..runtime.patching import wrap

_FILE, _MARK = "prefix_config.json", "asp_rotated_v1"


def check_prefixes() -> None:
    """Have PaddleNLP mark each prefix that it saves, and check the mark of each that it loads."""
    wrap(PrefixModelForCausalLM, "__init__", _add)
    wrap(PrefixModelForCausalLM, "from_pretrained", _load)
    # A unified checkpoint saves the config without calling the model.
    wrap(PrefixConfig, "save_pretrained", _save)


def _add(init: Around, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    self.prefix_config.asp_rotated = is_rotated(self)


def _save(save: Around, config: PrefixConfig, save_directory: str) -> None:
    save(config, save_directory)
    if getattr(config, "asp_rotated", False):
        write_json(Path(save_directory, _FILE), config.to_dict() | {_MARK: True})


def _load(load: Around, cls: type, model: Any, prefix_path: str, *args: Any, **kwargs: Any) -> Any:
    if (_MARK in read_json(Path(prefix_path, _FILE))) != is_rotated(model):
        raise ASPError(
            f"The prefix in {prefix_path} does not fit this model, because pruning has rotated the attention "
            "heads of only one of the two. Tune the prefix on this model, or prune with --method sparsegpt, "
            "which rotates nothing."
        )
    return load(cls, model, prefix_path, *args, **kwargs)
