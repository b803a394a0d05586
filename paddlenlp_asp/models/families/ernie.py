"""ERNIE, which is a BERT with an embedding for the task."""

from typing import Any

from paddlenlp.transformers import ErnieConfig, PretrainedConfig

from ..origin import origin_of
from .base import cannot_compute, same
from .bert import Bert
from .encoder import task_classes


class Ernie(Bert):
    title, hf_type, config_class, prefix = "ERNIE", "ernie", ErnieConfig, "ernie"
    classes = task_classes("Ernie", "ForMultipleChoice", "ForMaskedLM")
    classes |= {"ErnieForPreTraining": "ErnieForPretraining"}
    settings = Bert.settings | same("use_task_id", "task_type_vocab_size")
    paddle_only = {}

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        if config.use_task_id and config.task_id:
            raise cannot_compute("The ernie model of transformers", "task_id", config.task_id)
        if not config.type_vocab_size:
            raise cannot_compute("The ernie model of transformers", "type_vocab_size", 0)
        # PaddleNLP's own ERNIE ignores the setting.
        return super().export_config(config, kind) | ({} if origin_of(config) else {"layer_norm_eps": 1e-12})
