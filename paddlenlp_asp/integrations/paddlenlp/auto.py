"""The arguments and the Trainer for semi-auto parallel."""

from dataclasses import dataclass

import paddle
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments

from ...config import flag
from ...errors import ASPError
from ...patches.semi_auto import auto_trainer_class
from .arguments import ASPTrainingArguments
from .trainer import ASPTrainer

AutoTrainer = auto_trainer_class()


@dataclass
class ASPAutoTrainingArguments(ASPTrainingArguments, AutoTrainingArguments):
    """PaddleNLP's `AutoTrainingArguments`, with the flags of `ASPTrainingArguments`.

    Args:
        enable_auto_parallel: Train with Paddle's semi-auto parallel API. It must stay true.
    """

    enable_auto_parallel: bool = flag(True, "Train with Paddle's semi-auto parallel API.")

    def __post_init__(self) -> None:
        if not self.enable_auto_parallel:
            raise ASPError("This class needs enable_auto_parallel. Without it, use ASPTrainingArguments.")
        super().__post_init__()
        if self.pipeline_parallel_degree > 1 and paddle.get_device() == "cpu":
            raise ASPError("Paddle's semi-auto pipeline crashes on a CPU: set pipeline_parallel_degree to 1.")


class ASPAutoTrainer(ASPTrainer, AutoTrainer):  # type: ignore[misc,valid-type]
    """PaddleNLP's `AutoTrainer`, which trains sparse in the same cases as `ASPTrainer`.

    Args:
        **kwargs: Those of `AutoTrainer`, all by keyword. Give it `ASPAutoTrainingArguments`.
    """
