"""The run behind `recover`: the Trainer's distillation, with no labels."""

import math
import os
import re
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import set_seed
from paddlenlp.utils.fault_tolerance import LOSS_INF_ERROR, LOSS_NAN_ERROR
from paddlenlp.utils.log import logger

from ...data.examples import Examples
from ...data.samples import HELD_OUT_TOKENS, Samples
from ...data.text import Text
from ...errors import ASPError, first_few, tell_once
from ...files import Json
from ...integrations.paddlenlp.arguments import ASPTrainingArguments
from ...integrations.paddlenlp.run_folder import START_AGAIN, checkpoint_to_resume, run_folder_of
from ...masks.arrays import to_host, widen
from ...metadata import config_metadata, settings_of
from ...models.config import check_original, load_config
from ...models.offloaded import load_offloaded, save_offloaded
from ...models.pretrained import load_pretrained
from ...models.source import Name
from ...models.tokenizer import load_tokenizer
from ...patches.heads import fix_for_plain_text
from ...patches.resuming import saved_state
from ...pruning.mask_state import write
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import blocks_of
from ...runtime.offload import fetched, on_host
from ...runtime.ranks import fail_together
from ...scoring.comparison import Comparison, predict
from ...scoring.verdict import Reference, Verdict, reference_name
from ...storage.digest import digest_of
from ...storage.model_folder import replacing_model
from ...tasks import task_of
from ...tasks.batches import first_tokens, in_batches
from .levelling import level_gradients
from .trainer import RecoveryTrainer, distances_in
from .variation import VariedBatches

_FLAGS: dict[str, Any] = {
    "asp": True,
    "asp_distill_weight": 1,
    "do_train": True,
    "fp16_opt_level": "O2",
    "per_device_train_batch_size": 1,
    "warmup_ratio": 0.05,
    # In so short a run, more momentum overshoots.
    "adam_beta1": 0.7,
    "adam_beta2": 0.99,
    "adam_epsilon": 1e-12,
    "logging_steps": 10,
    "save_total_limit": 1,
    "unified_checkpoint": True,
    "remove_unused_columns": False,
    "disable_tqdm": False,
    "report_to": "none",
}
_RATE = 0.004
# A pruned classifier starts near its teacher, and the usual rate adds more noise than it removes error.
_RATE_FOR_CLASSES = 0.001
# A text that is short for this many steps is used up to this many times.
_STEPS, _PASSES = 3000, 30
# A text's class is one value, where a language model gives one for each token.
_HELD_OUT_TOKENS_FOR_CLASSES = 65536


class Recovery:
    """Call its methods in their order here, on all ranks."""

    verdict: Verdict
    """On the saved model. Only the first rank has it."""

    def __init__(
        self,
        model: Name,
        teacher: Name,
        output: Path,
        pattern: dict[str, Any],
        dtype: str,
        flags: dict[str, Any],
    ) -> None:
        self._model, self._teacher, self._output, self._dtype = model, teacher, output, dtype
        self._config = load_config(model)
        self._settings = settings_of(config_metadata(vars(self._config)), pattern)
        device = paddle.get_device()
        self.args = ASPTrainingArguments(
            str(output),
            asp_teacher=os.fspath(teacher),
            device=device if paddle.distributed.get_world_size() == 1 else device.partition(":")[0],
            bf16=dtype == "bfloat16",
            fp16=dtype == "float16",
            **{f"asp_{name}": value for name, value in self._settings.pattern_settings().items()},
            **_FLAGS | flags,
        )

    def load_student(self) -> None:
        self._checkpoint = checkpoint_to_resume(self.args)
        # Dropout would only add noise to the comparison with the teacher.
        for name, value in vars(self._config).items():
            if isinstance(value, float) and re.search("dropout($|_prob|_rate)", name):
                setattr(self._config, name, 0.0)
        model, tokenizer = load_pretrained(self._model, config=self._config, dtype=self._dtype)
        check_original(self._teacher, model.config, type(model).__name__, tokenizer)
        fix_for_plain_text(model)
        self._sparse = SparseModel(model, self._settings)
        if dense := self._sparse.dense_weights():
            raise ASPError(
                f"{self._model} is not {self._sparse.pattern}: {first_few(dense)}. Prune it first."
            )
        self._task = task_of(model, tokenizer or load_tokenizer(self._teacher))
        with fail_together():
            if not self.args.process_index:
                self._warn_of_another_teacher()

    def read_text(self, text: Text, length: int | None, batch_tokens: int, allow_changes: bool) -> None:
        """Tokenize as much as the run will use, and check that a resumed run has the same inputs."""
        args, task, random = self.args, self._task, np.random.default_rng(0)
        tokens = args.max_steps * batch_tokens * args.dataset_world_size if args.max_steps > 0 else math.inf
        judged = _HELD_OUT_TOKENS_FOR_CLASSES if task.has_small_output else HELD_OUT_TOKENS
        source = Samples(text, task, length)
        samples, held_out = source.split(tokens=tokens, held_out_tokens=judged)
        self._examples = Examples(source).held_out()
        if not held_out:
            raise ASPError(f"{text.name} gives one sample, and one must be held out. Give more text.")
        for sample in (*samples, *held_out):
            task.prepare_for_training(sample["input_ids"], random)
        digest = digest_of([text.digest(task.pairing), length])
        self._allows_changes = allow_changes
        usual_rate = _RATE_FOR_CLASSES if task.has_small_output else _RATE
        args.learning_rate = args.learning_rate or usual_rate
        self._batches, self._held_out = in_batches(samples, batch_tokens), in_batches(held_out)
        # The blocks' error is steady on a little text.
        checked = first_tokens(held_out, HELD_OUT_TOKENS) if self._learns_blocks() else held_out
        self._checked = in_batches(checked)
        schedule = f"{batch_tokens} {args.learning_rate} {args.dataset_world_size}"
        inputs = {"data": digest, "schedule": schedule}
        unchecked: Json = {}
        if self._checkpoint and not distances_in(saved_state(args, self._checkpoint)["log_history"]):
            # Only a checkpoint of release 4d5083e has no check. Its digests cannot be computed again.
            unchecked = inputs
        run_folder_of(args).declare(
            self._checkpoint, os.fspath(self._model), inputs, allow_changes, unchecked
        )

    def train(self) -> list[float]:
        """Train the pruned weights alone, and return the distance from the teacher at each check.

        Each weight's rate is in proportion to its root mean square.
        Neither moving the mask nor training the norms and biases gains, and those tell the right teacher.
        Training the embeddings too gains about 1%.
        """
        args, model, tokenizer = self.args, self._sparse.model, self._task.tokenizer
        for weight in model.parameters():
            weight.stop_gradient = True
        for weight in (chosen.weight for chosen in self._sparse.chosen):
            weight.stop_gradient = False
            weight.optimize_attr["learning_rate"] = float(fetched(weight).square().mean()) ** 0.5
        stops_early = args.max_steps < 0
        self._plan_steps()
        if self._checkpoint and not args.process_index:
            tell_once(f"Resuming from {self._checkpoint}.")
        set_seed(args.seed)
        count = args.max_steps * args.dataset_world_size
        data = VariedBatches(self._batches, count, getattr(tokenizer, "all_special_ids", []))
        trainer = RecoveryTrainer(
            model, args=args, train_dataset=data, data_collator=itemgetter(0), tokenizer=tokenizer
        )
        trainer.learns_blocks = self._learns_blocks()
        with trainer.autocast_smart_context_manager():
            level_gradients(self._sparse, self._batches[len(self._batches) // 2])
        try:
            trainer.recover(self._task, self._checked, self._checkpoint, stops_early, self._allows_changes)
        except ValueError as error:
            if not str(error).startswith((LOSS_NAN_ERROR, LOSS_INF_ERROR)):
                raise
            raise ASPError(f"The loss is not finite. Try a lower learning_rate. {START_AGAIN}") from None
        return distances_in(trainer.state.log_history)

    def save_the_better(self, as_paddle: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Save the trained model if it does better on held-out text, and otherwise the given one.

        On the first rank, return the scores before training, and those after it if it has helped.
        """
        with fail_together():
            return ({}, {}) if self.args.process_index else self._judge_and_save(as_paddle)

    def _learns_blocks(self) -> bool:
        """Return whether to learn each block's output. A weight outside the blocks would learn nothing.

        Even a tenth of a noisy output's error in the loss leaves a classifier further from its teacher than
        pruning did, and a check by that error chooses a step by chance.
        """
        inside = {id(weight) for block in blocks_of(self._sparse.model) for weight in block.parameters()}
        are_inside = all(id(chosen.weight) in inside for chosen in self._sparse.chosen)
        return self._task.has_noisy_output and are_inside

    def _plan_steps(self) -> None:
        args = self.args
        if args.max_steps < 0:
            one_pass = max(len(self._batches) // args.dataset_world_size, 1)
            args.max_steps = max(one_pass, min(_PASSES * one_pass, _STEPS))
        if args.max_steps > _STEPS:
            # A longer warm-up would look like a stall.
            args.warmup_steps = int(args.warmup_ratio * _STEPS)
        sizes = [sum(batch["input_ids"].size for batch in part) for part in (self._checked, self._batches)]
        # With fewer steps between them, the checks would take over a fifth of the time.
        fewest = math.ceil(2 * sizes[0] / sizes[1] * len(self._batches))
        args.eval_steps = max(min(math.ceil(args.max_steps / 10), 500), fewest)

    def _judge_and_save(self, as_paddle: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        # The weights are judged in the type that they are stored in.
        teacher, (model, tokenizer) = load_offloaded(self._teacher)[0], load_offloaded(self._model)
        stored, chosen = model.state_dict(), self._sparse.chosen
        trained = {id(stored[one.name]): one.weight for one in chosen}

        def as_saved(weight: Any) -> Any:
            return fetched(trained.get(id(weight), weight).astype(weight.dtype))

        before, after = Comparison(self._task), Comparison(self._task)
        for batch in self._held_out:
            wanted = predict(teacher, batch)
            before.add(batch, wanted, predict(model, batch))
            after.add(batch, wanted, predict(model, batch, as_saved))
        has_helped = after.distance() < before.distance()
        for one in chosen if has_helped else ():
            values = to_host(one.weight.astype("float32"))
            with on_host():
                write(stored[one.name], paddle.to_tensor(values))
        reference = Reference(self._task, self._examples, partial(predict, teacher), reference_name(teacher))
        self.verdict = reference.verdict(partial(predict, model))[0]
        with replacing_model(self._output) as folder:
            self.verdict.save(folder)
            save_offloaded(
                SparseModel(model, self._settings), tokenizer, self._model, folder, None, as_paddle
            )
        return before.result(), after.result() if has_helped else {}

    def _warn_of_another_teacher(self) -> None:
        """Pruning leaves norms and biases alone, so they tell the original from other models of its shape."""
        own, teachers = self._sparse.model.state_dict(), load_offloaded(self._teacher)[0].state_dict()
        for name in (name for name, weight in own.items() if weight.ndim == 1 and name in teachers):
            # Either may have been rounded to half precision.
            if not np.allclose(widen(to_host(own[name])), widen(to_host(teachers[name])), 2**-7, 2**-23):
                return logger.warning(
                    f"{self._teacher} and {self._model} differ in {name}, which pruning does not change. "
                    "Unless the model was trained since, this teacher is not its original."
                )
