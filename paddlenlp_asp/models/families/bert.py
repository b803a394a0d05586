"""BERT, and ERNIE, which is a BERT with an embedding for the task."""

from paddlenlp.transformers import BertConfig, ErnieConfig, PretrainedConfig, PretrainedModel

from ...files import Json
from .base import same
from .encoder import BLOCK_NAMES, WITH_SEGMENTS, Encoder, task_classes


class Bert(Encoder):
    """BERT, with the names of its pretraining heads."""

    title = "BERT"
    hf_type = "bert"
    prefix = "bert"
    config_class = BertConfig
    classes = task_classes("Bert") | {"BertForPreTraining": "BertForPretraining"}
    names = BLOCK_NAMES | {
        "predictions.transform.dense": "predictions.transform",
        "predictions.transform.LayerNorm": "predictions.layer_norm",
        "predictions.bias": "predictions.decoder_bias",
    }
    lm_head = "cls.predictions.decoder.weight"
    lm_bias = "cls.predictions.bias"
    paddle_only = {"pool_act": "tanh", "fuse": False}
    model_inputs = WITH_SEGMENTS

    def export_name(self, name: str, model: PretrainedModel) -> str | None:
        # The head's bias has two names.
        return super().export_name(name.replace("decoder.bias", "decoder_bias"), model)


class Ernie(Bert):
    """ERNIE. `transformers` always has its embedding of segments, and always takes task 0."""

    title = "ERNIE"
    hf_type = "ernie"
    prefix = "ernie"
    config_class = ErnieConfig
    classes = task_classes("Ernie") | {"ErnieForPreTraining": "ErnieForPretraining"}
    settings = Bert.settings | same("use_task_id", "task_type_vocab_size")
    paddle_only = {}
    ignored_unless_imported = {"layer_norm_eps": 1e-12}

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        if config.use_task_id:
            self.check_setting("transformers", "task_id", config.task_id, [0, None])
        if not config.type_vocab_size:
            self.check_setting("transformers", "type_vocab_size", 0, [])
        return super().export_config(config, class_name)
