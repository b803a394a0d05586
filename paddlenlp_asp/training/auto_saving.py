"""What a semi-auto parallel run saves beside Paddle's distributed checkpoint, so that it loads anywhere."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from paddlenlp.trainer import Trainer

from ..checkpoint.distributed import save_config, save_whole_model
from ..checkpoint.staging import is_first_on_its_disk
from ..upstream.patching import replaced, wrap
from ..upstream.semi_auto import skipping_shared_files
from ..upstream.trainer_access import checkpoint_folder


def save_ordinary_models(trainer: Trainer) -> None:
    def save_checkpoint(save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        folder = checkpoint_folder(trainer)
        with nullcontext() if is_first_on_its_disk(folder) else skipping_shared_files(trainer):
            save(*args, **kwargs)
        save_config(trainer.model, folder)

    def save_model(
        save: Callable[..., None], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        shared_files = nullcontext() if trainer.args.process_index == 0 else skipping_shared_files(trainer)
        # Its own save_model asks stage 3 of Fleet for the weights, which is not in use here.
        with replaced(trainer.args, "sharding", []), shared_files:
            save(output_dir, *args, **kwargs)
        if not trainer.args.to_static:
            save_whole_model(trainer.model, output_dir or trainer.args.output_dir)

    wrap(trainer, "_save_checkpoint", save_checkpoint)
    wrap(trainer, "save_model", save_model)
