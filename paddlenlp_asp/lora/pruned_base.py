"""The pruned base of a LoRA run. The run saves only the adapter, which is of no use without that base."""

from pathlib import Path

from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ..masks.arrays import Array, to_host
from ..models.paddle_folder import write_paddle_folder
from ..models.unsplit import unsplit
from ..pruning.metadata_checks import is_unsaved
from ..pruning.sparse_model import SparseModel
from ..runtime.patching import replaced
from ..runtime.ranks import fail_together
from ..storage.model_folder import set_aside
from ..storage.output_folder import atomic_folder
from .marks import check_base
from .masking import base_of

FOLDER = "pruned_base"


def keep_base(trainer: Trainer, sparse: SparseModel, checkpoint: str | None = None) -> None:
    """Save the base if it was pruned in this process and no folder has it. It is collective.

    `checkpoint` is the one that the run resumes, unless the run has pruned its base since.
    """
    model = trainer.model
    if not isinstance(model, LoRAModel):
        return
    with fail_together():
        if checkpoint:
            check_base(model, Path(checkpoint))
    base = model.model
    if not is_unsaved(base):
        return
    weights = _full_weights(trainer, sparse)
    folder = Path(trainer.args.output_dir, FOLDER)
    with fail_together():
        if trainer.args.process_index == 0 and not (checkpoint and folder.is_dir()):
            if folder.exists():
                # An adapter that an earlier run has saved may still need its own base.
                set_aside(folder.parent, [FOLDER])
            with atomic_folder(folder) as staged, replaced(base.config, "tensor_parallel_degree", 1):
                write_paddle_folder(base, trainer.tokenizer, weights, staged)
            logger.info(
                f"The pruned base is saved in {folder}. The adapter needs it, so keep the two together."
            )
    base.asp_is_unsaved = False


def _full_weights(trainer: Trainer, sparse: SparseModel) -> dict[str, Array]:
    """Return the base's weights on the first rank's host. It is collective."""
    runnable, provide = unsplit(sparse)
    base = base_of(runnable.model)
    on_host = {}
    for name, weight in base.state_dict().items():
        if ".lora_" in name:
            continue
        value = provide(weight)
        if base.config.tensor_parallel_degree > 1:
            with trainer.asp_checkpointer.merging_on_host():
                value = base.merge_tensor_parallel({name: value}, base.config)[name]
        if trainer.args.process_index == 0:
            on_host[name] = to_host(value)
    return on_host
