"""The run behind `recover`: the Trainer's distillation, with no labels."""

import math
import os
import pickle
import re
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import set_seed
from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.fault_tolerance import LOSS_INF_ERROR, LOSS_NAN_ERROR
from paddlenlp.utils.log import logger

from ...data.examples import Examples
from ...data.samples import Samples
from ...data.split import HELD_OUT_TOKENS
from ...data.text import Text
from ...errors import ASPError, first_few, tell_once
from ...files import Json
from ...integrations.paddlenlp.arguments import ASPTrainingArguments
from ...integrations.paddlenlp.run_folder import START_AGAIN, checkpoint_to_resume, run_folder_of
from ...masks.arrays import to_host, widen
from ...metadata import config_metadata, settings_of
from ...models.config import check_original, load_config
from ...models.offloaded import load_offloaded, save_in_source_format
from ...models.pretrained import load_pretrained
from ...models.source import Name
from ...models.tokenizer import load_tokenizer
from ...patches.heads import fix_for_plain_text
from ...patches.resuming import saved_state
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import blocks_of
from ...runtime.offload import fetched, on_host
from ...runtime.patching import replaced
from ...runtime.ranks import fail_together
from ...runtime.speed import using_tensor_cores
from ...runtime.tensors import overwrite
from ...scoring.comparison import Comparison, predict
from ...scoring.verdict import Reference, Verdict, reference_name
from ...storage.digest import digest_of
from ...storage.model_folder import replacing_model
from ...tasks import task_of
from ...tasks.base import Outputs
from ...tasks.batches import Batch, first_tokens, in_batches
from ...tasks.generate import Generate
from ...tasks.own_text import MOST_TOKENS, OWN_TEXT_FOLDER, OwnText, can_write
from ...tasks.sample_maker import Sample
from ..own_text import text_in_place_of
from .levelling import level_gradients
from .trainer import BLOCK_ERROR, DISTANCE, RecoveryTrainer, distances_in
from .variation import VariedBatches, padded_size

_RATE = 0.004
# At the usual rate, a language model first loses more by noise than a short run wins back.
_RATE_FOR_LANGUAGE = 0.002
# A block's own error has a steadier gradient, which bears a higher rate.
_RATE_FOR_BLOCKS = 0.007
# A model with a task head starts near its teacher, and its output's error has a noisy gradient.
_RATE_FOR_HEADS = 0.001
_USUAL_STEPS = 3000
# A longer warm-up would look like a stall.
_MOST_WARMUP_STEPS = 150
_MOST_WARMUP_STEPS_FOR_BLOCKS = 8
# Over a text that is too short for the usual steps.
_MOST_PASSES = 30
_REMEMBERED_VALUES = 1 << 28


class Recovery:
    """One run of `recover`. Call its public methods in their order here, and all but the last on all ranks.

    `pattern` has the sparsity settings that the user gave, and `flags` are further training arguments.
    """

    teachers_share = 1 / 3
    """The least share of a language model's steps that are on its teacher's text."""

    def __init__(
        self, model: Name, teacher: Name, output: Path, pattern: Json, dtype: str, **flags: Any
    ) -> None:
        self._model = model
        self._teacher = teacher
        self._output = output
        self._dtype = dtype
        self._config = load_config(model)
        self._settings = settings_of(config_metadata(vars(self._config)), pattern)
        device = paddle.get_device()
        if paddle.distributed.get_world_size() > 1:
            # Each rank has a device number of its own.
            device = device.partition(":")[0]
        self.args = ASPTrainingArguments(
            str(output),
            asp=True,
            asp_teacher=os.fspath(teacher),
            asp_distill_weight=1,
            **{f"asp_{name}": value for name, value in self._settings.pattern_settings().items()},
            do_train=True,
            device=device,
            bf16=dtype == "bfloat16",
            fp16=dtype == "float16",
            fp16_opt_level="O2",
            # Each item of the data set is a whole batch.
            per_device_train_batch_size=1,
            remove_unused_columns=False,
            # In so short a run, more momentum overshoots.
            adam_beta1=0.7,
            adam_beta2=0.99,
            adam_epsilon=1e-12,
            save_total_limit=1,
            unified_checkpoint=True,
            logging_steps=10,
            report_to="none",
            **flags,
        )

    def load_student(self) -> None:
        """Load the pruned model, and check that it has the pattern and fits the teacher."""
        model, tokenizer = load_pretrained(self._model, config=self._config, dtype=self._dtype)
        check_original(self._teacher, model.config, type(model).__name__, tokenizer)
        fix_for_plain_text(model)
        dense = SparseModel(model, self._settings).dense_weights()
        if dense:
            raise ASPError(
                f"{self._model} is not {self._settings.pattern}: {first_few(dense)}. Prune it first."
            )
        self.take_student(model, tokenizer or load_tokenizer(self._teacher), self._output / OWN_TEXT_FOLDER)
        with fail_together():
            if self.args.process_index == 0:
                self._warn_of_another_teacher()

    def take_student(
        self, model: PretrainedModel, tokenizer: PretrainedTokenizerBase, text_folder: Path
    ) -> None:
        """Take a pruned model to train in place. `text_folder` keeps the text that its teacher writes."""
        self._checkpoint = checkpoint_to_resume(self.args)
        self._sparse = SparseModel(model, self._settings)
        self._task = task_of(model, tokenizer)
        self._text_folder = text_folder

    def teachers_text(self) -> OwnText:
        """Return the text that the teacher writes, if it is a language model."""
        return OwnText(load_offloaded(self._teacher)[0], self._task, self._text_folder)

    def read_text(
        self, text: Text | None, length: int | None, batch_tokens: int, allow_changes: bool
    ) -> None:
        """Tokenize as much as the run will use, and take those samples."""
        args = self.args
        task = self._task
        text = text or text_in_place_of("--train_file", self.teachers_text())
        tokens = math.inf
        if args.max_steps > 0:
            tokens = args.max_steps * batch_tokens * args.dataset_world_size * self._users_share()
        # A text's class is one value, where a language model gives one for each token.
        held_out_tokens = task.scored_tokens if task.has_small_output else HELD_OUT_TOKENS
        source = Samples(text, task, length)
        samples, held_out = source.split(tokens=tokens, held_out_tokens=held_out_tokens)
        self._examples = Examples(source).held_out()
        if not held_out:
            raise ASPError(f"{text.name} gives one sample, and one must be held out. Give more text.")
        digest = digest_of([text.digest(task.pairing), length])
        self.take_samples(samples, held_out, digest, batch_tokens, allow_changes)

    def take_samples(
        self,
        samples: list[Sample],
        held_out: list[Sample],
        digest: str,
        batch_tokens: int,
        allow_changes: bool,
    ) -> None:
        """Check that a resumed run has the same inputs, and make the batches. `digest` is the text's."""
        args = self.args
        task = self._task
        random = np.random.default_rng(0)
        for sample in samples + held_out:
            task.prepare_for_training(sample["input_ids"], random)
        self._batches = in_batches(samples, batch_tokens)
        self._held_out = in_batches(held_out)
        self._check_batches = self._held_out
        self._check_key = DISTANCE
        rate = _RATE_FOR_HEADS if task.has_small_output else _RATE
        if isinstance(task, Generate):
            rate = _RATE_FOR_LANGUAGE
        if self._learns_blocks():
            # The blocks' error is steady on a little text.
            self._check_batches = in_batches(first_tokens(held_out, HELD_OUT_TOKENS))
            self._check_key = BLOCK_ERROR
            rate = _RATE_FOR_BLOCKS

        args.learning_rate = args.learning_rate or rate
        schedule = f"{batch_tokens} {args.learning_rate} {args.dataset_world_size}"
        inputs = {"data": digest, "schedule": schedule}
        history = saved_state(args, self._checkpoint)["log_history"]
        unchecked = []
        if self._checkpoint and not distances_in(history, self._check_key):
            # The checkpoint is of an earlier release. One of 4d5083e has no check, and another digest.
            unchecked = ["schedule"] if distances_in(history, DISTANCE) else list(inputs)
        run_folder_of(args).declare(
            self._checkpoint, os.fspath(self._model), inputs, allow_changes, unchecked
        )
        self._stops_early = args.max_steps < 0
        self._plan_steps()
        self._data = self._training_data(batch_tokens)

    def train(self, checks_anew: bool) -> list[float]:
        """Train the pruned weights alone, and return the distance from the teacher at each check.

        With `checks_anew`, a resumed run forgets its earlier checks.
        Each weight's rate is in proportion to its root mean square.
        Neither moving the mask nor training the norms and biases gains, and those tell the right teacher.
        Training the embeddings too gains about 1%.
        """
        args = self.args
        model = self._sparse.model
        for weight in model.parameters():
            weight.stop_gradient = True
        for chosen in self._sparse.chosen:
            weight = chosen.weight
            weight.stop_gradient = False
            weight.optimize_attr["learning_rate"] = float(fetched(weight).square().mean()) ** 0.5
        if self._checkpoint and args.process_index == 0:
            tell_once(f"Resuming from {self._checkpoint}.")
        set_seed(args.seed)
        trainer = RecoveryTrainer(
            model,
            args=args,
            train_dataset=self._data,
            data_collator=itemgetter(0),
            tokenizer=self._task.tokenizer,
        )
        trainer.check_key = self._check_key
        # Each replica would meet few of its own batches again.
        if args.dataset_world_size == 1 and len(self._batches) < self._users_share() * args.max_steps:
            trainer.room_to_remember = _REMEMBERED_VALUES
        with trainer.autocast_smart_context_manager():
            level_gradients(self._sparse, self._batches[len(self._batches) // 2])
        try:
            with using_tensor_cores(), _without_dropout(model):
                trainer.recover(
                    self._task, self._check_batches, self._checkpoint, self._stops_early, checks_anew
                )
        except ValueError as error:
            if not str(error).startswith((LOSS_NAN_ERROR, LOSS_INF_ERROR)):
                raise
            raise ASPError(f"The loss is not finite. Try a lower learning_rate. {START_AGAIN}") from None
        return distances_in(trainer.state.log_history, self._check_key)

    def save_the_better(self, as_paddle: bool) -> tuple[Json, Json | None, Verdict]:
        """Save the trained model if it does better on held-out text, and otherwise the given one.

        Call it on the first rank alone. It returns the distances before training, those after it or None if
        it has not helped, and the verdict on the saved model.
        """
        teacher, _ = load_offloaded(self._teacher)
        model, tokenizer = load_offloaded(self._model)
        stored = model.state_dict()
        trained = {id(stored[chosen.name]): chosen.weight for chosen in self._sparse.chosen}

        def as_saved(weight: paddle.Tensor) -> paddle.Tensor:
            """Return the trained weight, rounded to the type that it would be saved in."""
            return fetched(trained.get(id(weight), weight).astype(weight.dtype))

        dense = self._runner(teacher)
        given = self._runner(model)
        recovered = self._runner(model, as_saved)
        before = Comparison(self._task)
        after = Comparison(self._task)
        for batch in self._held_out:
            wanted = dense(batch)
            before.add(batch, wanted, given(batch))
            after.add(batch, wanted, recovered(batch))
        has_helped = after.distance() < before.distance()
        if has_helped:
            for chosen in self._sparse.chosen:
                values = to_host(chosen.weight.astype("float32"))
                with on_host():
                    overwrite(stored[chosen.name], paddle.to_tensor(values))

        # The verdict has examples of its own: unmasked, in another number, and none if the text is too short.
        reference = Reference(self._task, self._examples, dense, reference_name(teacher))
        verdict = reference.verdict(recovered if has_helped else given)
        with replacing_model(self._output) as folder:
            verdict.save(folder)
            sparse = SparseModel(model, self._settings)
            save_in_source_format(sparse, tokenizer, folder, as_paddle=as_paddle)
        return before.result(), after.result() if has_helped else None, verdict

    def _runner(
        self, model: PretrainedModel, provide: Callable[[paddle.Tensor], paddle.Tensor] = fetched
    ) -> Callable[[Batch], Outputs]:
        """Return a function that runs `model`. It keeps small outputs, which the verdict needs again."""
        known: dict[bytes, Outputs] = {}

        def run(batch: Batch) -> Outputs:
            key = pickle.dumps(batch)
            outputs = known.get(key) or predict(model, batch, provide)
            if self._task.has_small_output:
                known[key] = outputs
            return outputs

        return run

    def _training_data(self, batch_tokens: int) -> list[Batch] | VariedBatches:
        """Return the run's batches: the user's with the teacher's own text, or else with variants of them."""
        replicas = self.args.dataset_world_size
        count = self.args.max_steps * replicas
        own = []
        if can_write(self._task):
            tokens = min(self.teachers_share * count * batch_tokens, MOST_TOKENS * replicas)
            own = in_batches(self.teachers_text().samples(tokens), batch_tokens)
        if not own:
            return VariedBatches(self._batches, count, getattr(self._task.tokenizer, "all_special_ids", []))
        # Both texts get as many passes, but the teacher's keeps its share beside a text of any size.
        own_steps = round(count * max(len(own) / len(own + self._batches), self.teachers_share))
        return [*islice(cycle(own), own_steps), *islice(cycle(self._batches), count - own_steps)]

    def _users_share(self) -> float:
        """Return the largest share of the steps that are on the user's text."""
        return 1 - self.teachers_share if can_write(self._task) else 1

    def _learns_blocks(self) -> bool:
        """Return whether to learn each block's output. A weight outside the blocks would learn nothing.

        Under a task head, a few borderline texts decide any gradient that has passed through later blocks.
        Its noise undoes what the steps gain, and a check by the output's error chooses a step by chance.
        """
        inside = {id(weight) for block in blocks_of(self._sparse.model) for weight in block.parameters()}
        are_inside = all(id(chosen.weight) in inside for chosen in self._sparse.chosen)
        return self._task.has_small_output and are_inside

    def _plan_steps(self) -> None:
        """Set the number of steps, unless the user did, the warm-up, and the steps between two checks."""
        args = self.args
        if args.max_steps < 0:
            one_pass = max(len(self._batches) // args.dataset_world_size, 1)
            least = math.ceil(one_pass / self._users_share())
            args.max_steps = max(least, min(_MOST_PASSES * one_pass, _USUAL_STEPS))
        most = _MOST_WARMUP_STEPS_FOR_BLOCKS if self._learns_blocks() else _MOST_WARMUP_STEPS
        args.warmup_steps = min(math.ceil(args.max_steps / 20), most)
        # With fewer steps between them, the checks would take over a fifteenth of the time.
        fewest = 8 * padded_size(self._check_batches) / padded_size(self._batches) * len(self._batches)
        args.eval_steps = math.ceil(max(min(args.max_steps / 10, 500), fewest))

    def _warn_of_another_teacher(self) -> None:
        """Warn if a norm or a bias differs from the teacher's.

        Pruning leaves those alone, so they tell the original from other models of its shape.
        """
        teacher_weights = load_offloaded(self._teacher)[0].state_dict()
        for name, weight in self._sparse.model.state_dict().items():
            if weight.ndim != 1 or name not in teacher_weights:
                continue
            # Either may have been rounded to half precision.
            if not np.allclose(
                widen(to_host(weight)), widen(to_host(teacher_weights[name])), rtol=2**-7, atol=2**-23
            ):
                logger.warning(
                    f"{self._teacher} and {self._model} differ in {name}, which pruning does not change. "
                    "Unless the model was trained since, this teacher is not its original."
                )
                return


def _without_dropout(model: PretrainedModel) -> ExitStack:
    """Turn dropout off inside. It would only add noise to the comparison with the teacher."""
    stack = ExitStack()
    for owner in (model.config, *model.sublayers()):
        for name, value in list(vars(owner).items()):
            if isinstance(value, float) and re.search("dropout($|_prob|_rate)|^p$|^drop_prob$", name):
                stack.enter_context(replaced(owner, name, 0.0))
    return stack
