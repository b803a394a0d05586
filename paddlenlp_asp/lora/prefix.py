"""Prefix tuning on a pruned model.

A prefix holds attention values, so it fits only a model whose heads are in the basis that it was tuned in.
Pruning may rotate them. A prefix that is saved on a rotated model gets a mark of it in `prefix_config.json`.
"""

import functools
from pathlib import Path

import paddle
from paddle import nn
from paddlenlp.peft import PrefixConfig, PrefixModelForCausalLM

from ..errors import ASPError
from ..files import read_json, write_json
from ..metadata import is_rotated
from ..pruning.attention import attentions_in
from ..runtime.patching import run_after, run_before

_FILE = "prefix_config.json"
_MARK = "asp_rotated_v1"


@functools.cache
def check_prefixes() -> None:
    """Have PaddleNLP mark each prefix that it saves, and check the mark of each that it loads."""
    run_after(PrefixModelForCausalLM, "__init__", _note_mark)
    run_before(PrefixModelForCausalLM, "from_pretrained", _check_mark)
    # A unified checkpoint saves the config without calling the model.
    run_after(PrefixConfig, "save_pretrained", _save_mark)


def _mark_of(model: nn.Layer) -> bool | list[list[bool]]:
    """Return the mark of the model's rotation, as it is stored.

    It is a corner of the first value projection's mask, which tells one rotation from another and stays
    through training. A rank that lacks this corner gives True, and a model that is not rotated gives False.
    """
    if not is_rotated(model):
        return False
    attention = next(attentions_in(model), None)
    if attention is None or paddle.distributed.get_rank():
        return True
    return (attention.value.weight[:16, :4].astype("float32") != 0).tolist()


def _note_mark(self: PrefixModelForCausalLM, *_: object, **__: object) -> None:
    self.prefix_config.asp_mark = _mark_of(self)


def _save_mark(config: PrefixConfig, save_directory: str) -> None:
    if getattr(config, "asp_mark", False):
        write_json(Path(save_directory, _FILE), config.to_dict() | {_MARK: config.asp_mark})


def _check_mark(cls: type, model: nn.Layer, prefix_path: str, *_: object, **__: object) -> None:
    saved = read_json(Path(prefix_path, _FILE)).get(_MARK, False)
    current = _mark_of(model)
    # Where a corner is missing, it is enough that both models are rotated.
    is_unknown = saved and current and True in (saved, current)
    if saved != current and not is_unknown:
        raise ASPError(
            f"The prefix in {prefix_path} was tuned on another model, and pruning has rotated the attention "
            "heads of one of the two. Tune the prefix on this model, or prune with --method sparsegpt, which "
            "rotates nothing."
        )
