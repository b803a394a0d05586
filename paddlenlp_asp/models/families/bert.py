"""BERT."""

from paddlenlp.transformers import BertConfig, PretrainedModel

from .encoder import BLOCK_NAMES, WITH_SEGMENTS, Encoder, task_classes


class Bert(Encoder):
    title, hf_type, config_class, prefix = "BERT", "bert", BertConfig, "bert"
    classes = task_classes("Bert", "ForMultipleChoice", "ForMaskedLM")
    classes |= {"BertForPreTraining": "BertForPretraining"}
    names = BLOCK_NAMES | {
        "predictions.transform.dense": "predictions.transform",
        "predictions.transform.LayerNorm": "predictions.layer_norm",
        "predictions.bias": "predictions.decoder_bias",
    }
    lm_head, lm_bias = "cls.predictions.decoder.weight", "cls.predictions.bias"
    paddle_only = {"pool_act": "tanh", "fuse": False}
    model_inputs = WITH_SEGMENTS

    def export_name(self, name: str, model: PretrainedModel) -> str | None:
        # The head's bias has two names.
        return super().export_name(name.replace("decoder.bias", "decoder_bias"), model)
