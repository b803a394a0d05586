"""The ways in which PaddleNLP writes a model with its config, for whatever must happen at every save."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from inspect import signature
from pathlib import Path
from typing import Any

from paddlenlp.trainer.unified_checkpoint import UnifiedCheckpointHandler
from paddlenlp.transformers import PretrainedModel

from .patching import wrap

AroundSave = Callable[[Any, Path, Mapping[str, Any] | None], AbstractContextManager[None]]


def around_every_save(context: AroundSave) -> None:
    """Run each save inside `context(model, folder, state_dict)`. None stands for the model's own weights."""

    def pretrained(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature(save).bind(*args, **kwargs).arguments
        with context(call["self"], Path(call["save_dir"]), call.get("state_dict")):
            return save(*args, **kwargs)

    def unified(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature(save).bind(*args, **kwargs).arguments
        with context(call["model"], Path(call["output_dir"]), None):
            return save(*args, **kwargs)

    wrap(PretrainedModel, "save_pretrained", pretrained)
    wrap(UnifiedCheckpointHandler, "save_unified_checkpoint", unified)
