"""Prefix tuning on a pruned model.

A prefix holds attention values, so it fits only a model whose heads are in the basis that it was tuned in.
Pruning may rotate them. A prefix that is saved on a rotated model gets a mark of it in `prefix_config.json`.
"""

import functools
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.peft import PrefixConfig, PrefixModelForCausalLM

from ..errors import ASPError
from ..files import read_json, write_json
from ..metadata import is_rotated
from ..pruning.attention import attentions_in
from ..runtime.patching import wrap
from .classes import Around

_FILE, _MARK = "prefix_config.json", "asp_rotated_v1"


@functools.cache
def check_prefixes() -> None:
    """Have PaddleNLP mark each prefix that it saves, and check the mark of each that it loads."""
    wrap(PrefixModelForCausalLM, "__init__", _add)
    wrap(PrefixModelForCausalLM, "from_pretrained", _load)
    # A unified checkpoint saves the config without calling the model.
    wrap(PrefixConfig, "save_pretrained", _save)


def _mark_of(model: Any) -> Any:
    """Return False if the heads are not rotated, and otherwise a corner of the first values' mask.

    That tells one rotation from another, and stays through training. True says that this rank lacks it.
    """
    if not is_rotated(model):
        return False
    attention = next(attentions_in(model), None)
    if attention is None or paddle.distributed.get_rank():
        return True
    return (attention.value.weight[:16, :4].astype("float32") != 0).tolist()


def _add(init: Around, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    self.prefix_config.asp_mark = _mark_of(self)


def _save(save: Around, config: PrefixConfig, save_directory: str) -> None:
    save(config, save_directory)
    if mark := getattr(config, "asp_mark", False):
        write_json(Path(save_directory, _FILE), config.to_dict() | {_MARK: mark})


def _load(load: Around, cls: type, model: Any, prefix_path: str, *args: Any, **kwargs: Any) -> Any:
    marks = read_json(Path(prefix_path, _FILE)).get(_MARK, False), _mark_of(model)
    if marks[0] != marks[1] and not (True in marks and all(marks)):
        raise ASPError(
            f"The prefix in {prefix_path} was tuned on another model, and pruning has rotated the attention "
            "heads of one of the two. Tune the prefix on this model, or prune with --method sparsegpt, which "
            "rotates nothing."
        )
    return load(cls, model, prefix_path, *args, **kwargs)
