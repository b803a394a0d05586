"""The teacher that a trained language model gets unless the user says otherwise, where it can have one."""

from paddle.base.core import size_of_dtype
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..integrations.paddlenlp.arguments import ASPTrainingArguments
from ..integrations.paddlenlp.checks import check_second_batch
from ..integrations.paddlenlp.run_settings import recorded_settings
from ..metadata import config_metadata
from ..models.config import check_original, load_config, plain_name
from ..pruning.sparse_model import is_pruned
from ..tasks.generate import Generate
from ..tasks.own_text import LENGTH, can_write
from ..training.memory import bytes_for_weights, share_of_memory
from .language_model import LanguageModelArguments

_USABLE_MEMORY = 0.95
# For each token: the values that a block keeps for each channel, and the bytes of a score or a logit.
_VALUES_PER_CHANNEL = 40
_BYTES_PER_SCORE = 8
_BYTES_PER_LOGIT = 16


def choose_teacher(
    args: LanguageModelArguments,
    model: PretrainedModel,
    tokenizer: PretrainedTokenizerBase | None,
    name: str,
    checkpoint: str | None,
    length: int,
    tunes: bool = False,
    is_frozen: bool = False,
) -> None:
    """Make the model `name` the teacher in `args` if they leave that open, or say why not. It is collective.

    Args:
        args: The run's arguments.
        model: The trained model, without an adapter.
        tokenizer: The run's tokenizer.
        name: The folder or the hub name that the run starts from.
        checkpoint: The checkpoint that the run resumes, if any. If it had no such teacher, it gets none.
        length: The tokens in the longest sample.
        tunes: Whether the data teaches a new task, on which the teacher would hold the student back.
        is_frozen: Whether only an adapter is trained.
    """
    is_open = args.asp_distill is None and not args.asp_teacher and args.asp_recipe != "retrain"
    if not (is_open and args.asp and args.do_train):
        return
    if checkpoint and recorded_settings(checkpoint, {}).get("distill_on", "data") == "data":
        return
    try:
        _check_layout(args, model.config)
        if config_metadata(vars(load_config(name))) or (not checkpoint and is_pruned(model)):
            raise ASPError("It is pruned already. Name its dense original with asp_teacher.")
        check_original(name, model.config, plain_name(model), tokenizer)
        if tunes and not can_write(Generate(model, tokenizer)):
            raise ASPError("It cannot write its own text under sequence parallel, or in this family.")
        if not fits_with_teacher(args, model, args.per_device_train_batch_size, length + LENGTH, is_frozen):
            raise ASPError("A copy of it may not fit in memory. To try all the same, name it as asp_teacher.")
    except ASPError as obstacle:
        logger.warning(f"The model trains without a teacher, and so forgets more. {obstacle}")
        return
    logger.info("The dense model teaches the sparse one. To save that time, set asp_distill to false.")
    args.asp_teacher = name
    if args.asp_distill_on == "data":
        # With all of the weight on the teacher, the data could teach only through it.
        args.asp_distill_on = "own_text" if tunes and args.asp_distill_weight < 1 else "both"


def fits_with_teacher(
    args: ASPTrainingArguments, model: PretrainedModel, rows: int, length: int, is_frozen: bool
) -> bool:
    """Estimate whether a batch of this shape fits on each device. It errs on the safe side."""
    config = model.config
    width = size_of_dtype(model.parameters()[0].dtype)
    gradient = 4 if args.amp_master_grad else width
    weights = bytes_for_weights(
        model, width, 0 if is_frozen else gradient, max(args.sharding_parallel_degree, 1)
    )
    per_block = _VALUES_PER_CHANNEL * config.hidden_size * width
    if not config.use_flash_attention:
        per_block += _BYTES_PER_SCORE * config.num_attention_heads * length
    # With recompute, what all blocks keep is about as much as one more needs.
    blocks = 2 if args.recompute else config.num_hidden_layers
    per_token = blocks * per_block + _BYTES_PER_LOGIT * config.vocab_size
    return share_of_memory(weights + per_token * rows * length) <= _USABLE_MEMORY


def _check_layout(args: LanguageModelArguments, config: PretrainedConfig) -> None:
    """Raise if a step cannot run the teacher, or the student on a second batch."""
    splits_samples = max(args.sep_parallel_degree, args.context_parallel_degree) > 1
    if args.to_static or splits_samples or getattr(config, "use_fused_head_and_loss_fn", False):
        raise ASPError("It can have none with to_static, context or sep parallel, or a fused head and loss.")
    if args.enable_auto_parallel and args.device == "cpu" and config.dtype != "float32":
        raise ASPError("On a CPU, semi-auto parallel cannot add up gradients in half precision.")
    check_second_batch(args, config)
