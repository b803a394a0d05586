"""`recover`: a pruned model learns from its dense original."""

from contextlib import ExitStack
from typing import Literal

from ...data.text import Text, TextSource
from ...errors import ASPError
from ...files import user_path
from ...models.source import Name, check_model_name
from ..common import Result, command_line, workflow
from ..options import Dtype, Words, explicit_settings
from ..paddle_state import using_paddle


@workflow
def recover(
    model: Name,
    *,
    teacher: Name,
    train_file: TextSource | Text | None = None,
    output_dir: Name,
    max_steps: int | None = None,
    max_seq_length: int | None = None,
    text_columns: Words | None = None,
    encoding: str | None = None,
    batch_tokens: int = 1024,
    learning_rate: float | None = None,
    save_steps: int | None = None,
    sharding: Literal["stage1", "stage2"] | None = None,
    overwrite_output_dir: bool = False,
    allow_changed_inputs: bool = False,
    pattern: str | None = None,
    mask_algo: str | None = None,
    include: Words | None = None,
    exclude: Words | None = None,
    device: str | None = None,
    dtype: Dtype = "float32",
    format: Literal["paddle"] | None = None,
) -> Result:
    """Win back a pruned model's accuracy, by distilling it from its dense original on text without labels.

    Args:
        model: The pruned model's folder or hub name.
        teacher: The dense original's folder or hub name.
        train_file: Plain text, a table, chats or token ids. A language model needs none,
            because its teacher writes text too.
        output_dir: A new folder, or that of a run to resume.
        max_steps: The number of steps. Default: while the model gains on held-out text.
        max_seq_length: The most tokens in a sample. Default: 512, or the model's limit if that is lower.
        text_columns: A table's column of text, or the two columns of a pair. Default: found from the header.
        encoding: The file's encoding, such as gb18030. Default: detected.
        batch_tokens: The tokens in one step on each rank. Default: 1024.
        learning_rate: Adam's peak rate, relative to each weight's size. Default: 0.002 to 0.007.
        save_steps: Also save a checkpoint every so many steps. Default: only at each check of the model.
        sharding: Split the optimizer over the ranks.
        overwrite_output_dir: Set an earlier run aside, and start again.
        allow_changed_inputs: Resume although the models, the text or the schedule have changed.
        pattern: N weights kept of every M. Default: the model's own, or else 2:4.
        mask_algo: mask_1d, or for transposable masks mask_2d_greedy or mask_2d_best.
        include: Globs of weights to prune besides the default ones. Default: the model's own.
        exclude: Globs of weights to leave dense. Default: the model's own.
        device: cpu, gpu or gpu:N. Default: a GPU if there is one.
        dtype: The type to compute in. Half precision needs a GPU. Default: float32.
        format: paddle saves the model for PaddleNLP. Default: as the model came.

    Returns:
        The `output_dir`, whether the model has `improved`, and the `verdict` and the other keys of `compare`
        on held-out text. The dict `before` has the given model's distances. `distances` has the distance
        from the teacher before training and at each check. Only the first rank gets these.
    """
    for name in (model, teacher):
        check_model_name(name)
        if user_path(name).resolve() == user_path(output_dir).resolve():
            raise ASPError(f"{output_dir} is the folder of {name}. Give another output_dir.")
    text = None if train_file is None else Text.of(train_file, encoding, text_columns)
    settings = explicit_settings(pattern=pattern, mask_algo=mask_algo, include=include, exclude=exclude)
    with using_paddle(device, dtype, trains=True):
        from ...integrations.paddlenlp.run_folder import START_AGAIN, claim_output_dir
        from ...runtime.ranks import fail_together, wait_for_first_rank
        from ...scoring.comparison import describe
        from .run import Recovery

        run = Recovery(
            model,
            teacher,
            user_path(output_dir),
            settings,
            dtype,
            max_steps=max_steps or -1,
            save_steps=save_steps or 0,
            learning_rate=learning_rate or 0,
            sharding=sharding or "",
            overwrite_output_dir=overwrite_output_dir,
            disable_tqdm=False,
        )
        with claim_output_dir(run.args):
            run.load_student()
            run.read_text(text, max_seq_length, batch_tokens, allow_changed_inputs)
            distances = run.train(checks_anew=allow_changed_inputs)
            with fail_together(), ExitStack() as stack:
                stack.callback(wait_for_first_rank, None)
                if run.args.process_index != 0:
                    return Result()
                before, after, verdict = run.save_the_better(as_paddle=format == "paddle")

    lines = ["Before:", describe(before, "held-out samples")]
    if after:
        lines += ["After:", describe(after, "held-out samples"), f"Saved in {output_dir}."]
    else:
        lines.append(f"Training gave no better model, so {output_dir} has the one that was given.")
        lines.append(f"Try more text or a lower learning_rate. {START_AGAIN}")
    compare = command_line("compare", teacher, output_dir, "--text_file", "OTHER_TEXT", "--layers")
    return Result(
        verdict.ending(lines, f"Next, find the layers that are best left dense: {compare}"),
        output_dir=str(output_dir),
        improved=bool(after),
        **(after or before) | verdict.to_dict(),
        before=before,
        distances=distances,
    )
