"""Mistral."""

import numpy as np
from paddlenlp.transformers import MistralConfig, PretrainedConfig, PretrainedModel

from ...files import Json
from ...patches.imported import apply_sliding_window
from .base import same
from .llama import Llama


class Mistral(Llama):
    """Mistral, which is a Llama with a sliding window."""

    title = "Mistral"
    hf_type = "mistral"
    config_class = MistralConfig
    classes = same("MistralModel", "MistralForCausalLM")
    settings = Llama.settings | same("hidden_act", "sliding_window")
    hf_only = {"tie_word_embeddings": False}
    paddle_only = {}
    ignored_unless_imported = {"sliding_window": None}
    rope_scalings = ()

    def import_config(self, hf_config: Json) -> Json:
        window = hf_config.get("sliding_window", 4096)
        # Paddle embeds the padding token as zeros, and many models pad with their end-of-text token.
        return super().import_config(hf_config) | {"pad_token_id": None, "sliding_window": window}

    def export_array(self, name: str, array: np.ndarray, config: PretrainedConfig) -> np.ndarray:
        if name.endswith("embed_tokens.weight") and config.pad_token_id is not None:
            array = array.copy()
            array[config.pad_token_id] = 0
        return super().export_array(name, array, config)

    def match_transformers(self, model: PretrainedModel) -> None:
        apply_sliding_window(model)
