"""The pruned base of a LoRA run. The run saves only the adapter, which is of no use without that base."""

from pathlib import Path
from typing import Any

from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import TrainingArguments
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..masks.arrays import to_host
from ..models.extras import save_extras
from ..pruning.metadata_checks import is_unsaved
from ..pruning.sparse_model import SparseModel
from ..runtime.patching import replaced
from ..runtime.ranks import fail_together
from ..storage.model_folder import set_aside
from ..storage.output_folder import atomic_folder
from .marks import check_base

FOLDER = "pruned_base"


def check_base_can_be_saved(args: TrainingArguments, model: Any) -> None:
    if isinstance(model, LoRAModel) and args.pipeline_parallel_degree > 1:
        raise ASPError(
            "Under pipeline parallel, LoRA cannot save a base that was pruned in memory. Prune first, with "
            "`paddlenlp-asp prune`, and add the adapter to the saved model."
        )


def keep_base(trainer: Any, sparse: SparseModel) -> None:
    """Save the base if it was pruned in this process and no folder has it. It is collective."""
    if not isinstance(trainer.model, LoRAModel):
        return
    base, folder, resumed = (
        trainer.model.model,
        Path(trainer.args.output_dir, FOLDER),
        trainer.asp_resumed_from,
    )
    with fail_together():
        if resumed:
            check_base(trainer.model, Path(resumed))
    if not is_unsaved(base):
        return
    check_base_can_be_saved(trainer.args, trainer.model)
    weights = _whole_weights(trainer, sparse)
    with fail_together():
        if trainer.args.process_index == 0 and not (resumed and folder.is_dir()):
            # An adapter that an earlier run has saved may still need its own.
            set_aside(folder.parent, [FOLDER] if folder.exists() else [])
            with atomic_folder(folder) as staged, replaced(base.config, "tensor_parallel_degree", 1):
                base.save_pretrained(str(staged), state_dict=weights)
                if trainer.tokenizer is not None:
                    trainer.tokenizer.save_pretrained(str(staged))
                save_extras(base, trainer.tokenizer, staged)
            logger.info(
                f"The pruned base is saved in {folder}. The adapter needs it, so keep the two together."
            )
    base.asp_is_unsaved = False


def _whole_weights(trainer: Any, sparse: SparseModel) -> dict[str, Any]:
    """Return the base's weights on the first rank's host. It is collective."""
    base, layout, on_host = trainer.model.model, sparse.layout(), {}
    weights = {name: weight for name, weight in base.state_dict().items() if ".lora_" not in name}
    if base.config.tensor_parallel_degree > 1:
        with trainer.asp_checkpointer.merging_on_host():
            return base.merge_tensor_parallel(weights, base.config)
    for name, weight in weights.items():
        full = layout.full(weight)
        if trainer.args.process_index == 0:
            on_host[name] = to_host(full)
    return on_host
