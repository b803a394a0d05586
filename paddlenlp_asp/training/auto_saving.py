"""What a semi-auto parallel run saves beside Paddle's distributed checkpoint, so that it loads anywhere."""

from collections.abc import Callable
from typing import Any

from paddlenlp.trainer import Trainer

from ..checkpoint.distributed import save_config, save_whole_model
from ..upstream.patching import replaced, wrap
from ..upstream.trainer_access import checkpoint_folder


def save_ordinary_models(trainer: Trainer) -> None:
    def save_checkpoint(save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        save_config(trainer.model, checkpoint_folder(trainer))

    def save_model(
        save: Callable[..., None], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # Its own save_model asks stage 3 of Fleet for the weights, which is not in use here.
        with replaced(trainer.args, "sharding", []):
            save(output_dir, *args, **kwargs)
        if not trainer.args.to_static:
            save_whole_model(trainer.model, output_dir or trainer.args.output_dir)

    wrap(trainer, "_save_checkpoint", save_checkpoint)
    wrap(trainer, "save_model", save_model)
