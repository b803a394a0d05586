"""The run behind `paddlenlp-asp recover`: the Trainer's distillation, with no labels."""

import math
import re
import sys
from argparse import Namespace
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import ProgressCallback, TrainerCallback, set_seed
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.fault_tolerance import LOSS_INF_ERROR, LOSS_NAN_ERROR
from paddlenlp.utils.log import logger

from ..checkpoint.discovery import checkpoints_in
from ..checkpoint.model_folder import files_of_a_run, replacing_model
from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..evaluation.comparison import Batch, Comparison, describe, predict
from ..files import user_path
from ..integrations.paddlenlp.arguments import ASPTrainingArguments
from ..integrations.paddlenlp.output_dir import claim_output_dir
from ..integrations.paddlenlp.trainer import ASPTrainer
from ..masks.arrays import to_host, widen
from ..metadata import config_metadata, with_defaults_from
from ..models.config import check_twins, load_config
from ..models.offloaded import load_offloaded, save_offloaded
from ..models.pretrained import load_pretrained
from ..models.tokenizer import load_tokenizer
from ..patches.heads import fix_for_plain_text
from ..patches.offload import fetched, on_host
from ..patches.ranks import fail_together
from ..pruning.mask_state import write
from ..pruning.sparse_model import SparseModel
from .console import set_verbosity
from .digest import digest_of_arrays
from .inputs import check_same_inputs, saved_inputs
from .launch import START_AGAIN, checkpoint_to_resume
from .sample_maker import Sample
from .samples import Samples, first_tokens, in_batches

_HELD_OUT_SHARE = 0.05
_HELD_OUT_TOKENS = 4096
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class _Text(paddle.io.Dataset):
    """The training batches, each of samples of about one length, so that little is padding."""

    samples: list[Sample]
    batches: list[Batch]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        return self.batches[index]

    def digest(self) -> str:
        return digest_of_arrays(sample["input_ids"] for sample in self.samples)


class _SaveLastStep(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= state.global_step >= state.max_steps


class _ProgressWithLoss(ProgressCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix_str(f"distance from the teacher {logs['loss']:.4g}", refresh=False)


def recover(options: Namespace, pattern: dict[str, Any]) -> str | None:
    """Train, save the better of the two models, and return a summary on the first rank. It is collective."""
    set_verbosity(False)
    check_twins(options.teacher, options.model)
    config = load_config(options.model)
    settings = ASPConfig.parse(**with_defaults_from(config_metadata(vars(config)), pattern))
    args = _arguments(options, settings)
    with claim_output_dir(args):
        checkpoint = checkpoint_to_resume(args)
        output = Path(args.output_dir)
        if files_of_a_run(output) and not (checkpoints_in(output) or args.overwrite_output_dir):
            raise ASPError(f"{output} holds a model. Give another output_dir, or --overwrite_output_dir.")
        model, tokenizer = load_pretrained(
            options.model, config=_without_dropout(config), dtype=options.dtype
        )
        fix_for_plain_text(model)
        sparse = SparseModel(model, settings)
        if dense := sparse.dense_weights():
            raise ASPError(f"{options.model} is not {sparse.pattern}: {first_few(dense)}. Prune it first.")
        train, held_out = _read_text(options, model, tokenizer or load_tokenizer(options.teacher), checkpoint)
        schedule = f"{options.batch_tokens} {options.learning_rate} {args.dataset_world_size}"
        check_same_inputs(args, checkpoint, options.model, train, options.allow_changed_inputs, schedule)
        with fail_together():
            if not args.process_index:
                _warn_of_another_teacher(model, options)
        _train(sparse, args, options, train, checkpoint)
        with fail_together():
            summary = _save_the_better(sparse, options, held_out, output) if not args.process_index else None
    return summary


def _without_dropout(config: Any) -> Any:
    """Dropout would only add noise to the comparison with the teacher."""
    for name, value in vars(config).items():
        if isinstance(value, float) and re.search("dropout($|_prob|_rate)", name):
            setattr(config, name, 0.0)
    return config


def _warn_of_another_teacher(model: PretrainedModel, options: Namespace) -> None:
    """Pruning leaves norms and biases alone, so they tell the original from other models of its shape."""
    own, teachers = model.state_dict(), load_offloaded(options.teacher)[0].state_dict()
    for name in (name for name, weight in own.items() if weight.ndim == 1 and name in teachers):
        # Either may have been rounded to half precision.
        if not np.allclose(widen(to_host(own[name])), widen(to_host(teachers[name])), 2**-7, 2**-23):
            logger.warning(
                f"{options.teacher} and {options.model} differ in {name}, which pruning does not change. "
                "Unless the model was trained since, this teacher is not its original."
            )
            return


def _arguments(options: Namespace, settings: ASPConfig) -> ASPTrainingArguments:
    device = paddle.get_device()
    return ASPTrainingArguments(
        str(user_path(options.output_dir)),
        asp=True,
        asp_teacher=options.teacher,
        asp_distill_weight=1,
        **{f"asp_{name}": value for name, value in settings.pattern_settings().items()},
        do_train=True,
        overwrite_output_dir=options.overwrite_output_dir,
        device=device if paddle.distributed.get_world_size() == 1 else device.partition(":")[0],
        sharding=options.sharding or "",
        bf16=options.dtype == "bfloat16",
        fp16=options.dtype == "float16",
        fp16_opt_level="O2",
        per_device_train_batch_size=1,
        learning_rate=options.learning_rate,
        warmup_ratio=0.05,
        # In so short a run, more momentum overshoots.
        adam_beta1=0.7,
        adam_beta2=0.99,
        adam_epsilon=1e-12,
        logging_steps=10,
        save_total_limit=1,
        unified_checkpoint=True,
        remove_unused_columns=False,
        disable_tqdm=False,
        report_to="none",
    )


def _read_text(
    options: Namespace, model: PretrainedModel, tokenizer: Any, checkpoint: str | None
) -> tuple[_Text, list[Batch]]:
    """Return the training batches, and held-out ones from the part that `prune` never calibrates on."""
    text, sizes = Samples(options.train_file, options.encoding), (None, options.max_seq_length)
    samples, held_out = text.split(tokenizer, model.config, *sizes)
    if not held_out:
        raise ASPError(f"{options.train_file} gives one sample, and one must be held out. Give more text.")
    found = _batches([held_out, samples], model, tokenizer, options.batch_tokens)
    if checkpoint and (saved := saved_inputs(checkpoint).get("data")) != found[0].digest():
        # A checkpoint of release 4d5083e held out any samples, and goes on only with the same ones.
        earlier = _batches(
            [text.take(tokenizer, model.config, *sizes)], model, tokenizer, options.batch_tokens
        )
        return earlier if earlier[0].digest() == saved else found
    return found


def _batches(
    parts: list[list[Sample]], model: PretrainedModel, tokenizer: Any, batch_tokens: int
) -> tuple[_Text, list[Batch]]:
    """Hold out some samples of the first part, and train on all others."""
    random = np.random.default_rng(0)
    samples = [part[index] for part in parts for index in random.permutation(len(part))]
    if type(model).__name__.endswith(("MaskedLM", "Pretraining", "Generator")):
        # With nothing hidden, such a head would only copy its input.
        for ids in (sample["input_ids"][1:-1] for sample in samples):
            ids[random.random(len(ids)) < _MASKED_SHARE] = tokenizer.mask_token_id
    held_out = first_tokens(
        samples[: min(math.ceil(_HELD_OUT_SHARE * len(samples)), len(parts[0]))], _HELD_OUT_TOKENS
    )
    train = samples[len(held_out) :]
    return _Text(train, in_batches(train, batch_tokens)), in_batches(held_out)


def _train(
    sparse: SparseModel, args: ASPTrainingArguments, options: Namespace, text: _Text, checkpoint: str | None
) -> None:
    """Train the pruned weights alone, each at a rate in proportion to its root mean square."""
    for weight in sparse.model.parameters():
        weight.stop_gradient = True
    for weight in (chosen.weight for chosen in sparse.chosen):
        weight.stop_gradient = False
        weight.optimize_attr["learning_rate"] = float(fetched(weight).square().mean()) ** 0.5
    args.max_steps = options.max_steps or max(len(text) // args.dataset_world_size, 1)
    args.save_steps = options.save_steps or min(math.ceil(args.max_steps / 5), 500)
    if checkpoint and not args.process_index:
        print(f"Resuming from {checkpoint}.", file=sys.stderr)
    set_seed(args.seed)
    trainer = ASPTrainer(
        model=sparse.model,
        args=args,
        train_dataset=text,
        data_collator=itemgetter(0),
        callbacks=[_SaveLastStep],
    )
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_ProgressWithLoss)
    try:
        trainer.train(resume_from_checkpoint=checkpoint)
    except ValueError as error:
        if not str(error).startswith((LOSS_NAN_ERROR, LOSS_INF_ERROR)):
            raise
        raise ASPError(f"The loss is not finite. Try a lower learning_rate. {START_AGAIN}") from None


def _save_the_better(trained: SparseModel, options: Namespace, held_out: list[Batch], output: Path) -> str:
    """Put the trained weights into the model as it was stored, and keep them if they do better there."""
    teacher, (model, tokenizer) = load_offloaded(options.teacher)[0], load_offloaded(options.model)
    stored = model.state_dict()
    new = {id(stored[chosen.name]): chosen.weight for chosen in trained.chosen}

    def as_saved(weight: paddle.Tensor) -> paddle.Tensor:
        return fetched(new.get(id(weight), weight).astype(weight.dtype))

    before, after = Comparison(model), Comparison(model)
    for batch in held_out:
        wanted = predict(teacher, batch)
        before.add(batch, wanted, predict(model, batch))
        after.add(batch, wanted, predict(model, batch, as_saved))
    lines = ["Before:", describe(before.result(), "held-out samples")]
    if after.distance() < before.distance():
        for chosen in trained.chosen:
            values = to_host(chosen.weight.astype("float32"))
            with on_host():
                write(stored[chosen.name], paddle.to_tensor(values))
        lines += ["After:", describe(after.result(), "held-out samples"), f"Saved in {options.output_dir}."]
    else:
        logger.warning(
            f"Training did not help on held-out text. Try more text or a lower learning_rate. {START_AGAIN}"
        )
        lines.append(f"Training gave no better model, so {options.output_dir} has the one that was given.")
    with replacing_model(output) as folder:
        save_offloaded(
            SparseModel(model, trained.settings),
            tokenizer,
            options.model,
            folder,
            as_paddle=options.format == "paddle",
        )
    return "\n".join(lines)
