"""The teacher that a trained language model gets unless the user says otherwise, where it can have one."""

from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..integrations.paddlenlp.checks import mode_without_layers
from ..integrations.paddlenlp.run_settings import recorded_settings
from ..pruning.sparse_model import is_pruned
from ..runtime.offload import device_bytes
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import size_of
from ..tasks.own_text import LENGTH
from .language_model import LanguageModelArguments

_USABLE_MEMORY = 0.95
# The bytes of a trained weight: its gradient, and what sharding splits of the optimizer's.
_GRADIENT_BYTES = 4
_OPTIMIZER_BYTES = 12
# For each token: the values that a block keeps for each channel, and the loss's bytes for each logit.
_VALUES_PER_CHANNEL = 40
_BYTES_PER_LOGIT = 16


def choose_teacher(
    args: LanguageModelArguments,
    model: PretrainedModel,
    checkpoint: str | None,
    teaches_on: str,
    obstacle: str = "",
    is_frozen: bool = False,
) -> bool:
    """Turn distillation on in `args` if they leave it open, or say why not. Return whether it did.

    A resumed run keeps the choice of its checkpoint. It is collective.

    Args:
        args: The run's arguments.
        model: The trained model, without an adapter.
        checkpoint: The checkpoint that the run resumes, if any.
        teaches_on: The value for `asp_distill_on`.
        obstacle: The caller's own reason against a teacher, if it has one.
        is_frozen: Whether only an adapter is trained.
    """
    is_open = args.asp_distill is None and not args.asp_teacher and args.asp_recipe != "retrain"
    if not (is_open and args.asp and args.do_train):
        return False
    if checkpoint:
        if recorded_settings(checkpoint, {}).get("distill_on") != teaches_on:
            return False
    else:
        obstacle = obstacle or _obstacle(args, model, is_frozen)
        if obstacle:
            logger.warning(f"The model trains without a teacher, and so forgets more: {obstacle}.")
            return False
        logger.info("The dense model teaches the sparse one. To save that time, set asp_distill to false.")
    args.asp_distill = True
    args.asp_distill_on = teaches_on
    return True


def fits_with_teacher(
    args: LanguageModelArguments, model: PretrainedModel, tokens: int, is_frozen: bool
) -> bool:
    """Estimate whether a step of `tokens` tokens fits on each device. It errs on the safe side."""
    config = model.config
    weights = model.parameters()
    width = weights[0].element_size()
    # The student, the teacher and the mask.
    per_weight: float = 2 * width + 1
    if not is_frozen:
        per_weight += _GRADIENT_BYTES + _OPTIMIZER_BYTES / max(args.sharding_parallel_degree, 1)
    per_block = _VALUES_PER_CHANNEL * config.hidden_size * width
    if not config.use_flash_attention:
        per_block += 8 * config.num_attention_heads * config.seq_length
    # With recompute, what all blocks keep is about as much as one more needs.
    blocks = 2 if args.recompute else config.num_hidden_layers
    per_token = blocks * per_block + _BYTES_PER_LOGIT * config.vocab_size
    needed = per_weight * sum(map(size_of, weights)) + per_token * tokens
    if args.device == "cpu":
        needed *= args.world_size
    return all(all_gather_objects(needed <= _USABLE_MEMORY * device_bytes()))


def _obstacle(args: LanguageModelArguments, model: PretrainedModel, is_frozen: bool) -> str:
    """Return why the run cannot have a teacher, or nothing if it can."""
    mode = mode_without_layers(args)
    if max(args.sep_parallel_degree, args.context_parallel_degree) > 1:
        mode = "context or sep parallel"
    if mode:
        return f"distillation does not support {mode}"
    if getattr(model.config, "use_fused_head_and_loss_fn", False):
        return "with use_fused_head_and_loss_fn it gives no logits"
    if is_pruned(model):
        return "it is pruned already. Name its dense original with asp_teacher"
    tokens = args.per_device_train_batch_size * (model.config.seq_length + LENGTH)
    if not fits_with_teacher(args, model, tokens, is_frozen):
        return "a copy of it may not fit in memory. To try all the same, set asp_distill to true"
    return ""
