"""Mistral, which has Llama's names."""

from typing import Any

import numpy as np
from paddlenlp.transformers import MistralConfig, PretrainedConfig, PretrainedModel

from ...patches.imported import apply_sliding_window
from ..origin import origin_of
from .base import same
from .llama import Llama


class Mistral(Llama):
    title, hf_type, config_class = "Mistral", "mistral", MistralConfig
    classes = same("MistralModel", "MistralForCausalLM")
    settings = Llama.settings | same("hidden_act", "sliding_window")
    hf_only = {"tie_word_embeddings": False}
    paddle_only = {}
    rope_scalings = ()

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        # Paddle embeds the padding token as zeros, and many models pad with their end-of-text token.
        window = hf_config.get("sliding_window", 4096)
        return super().import_config(hf_config) | {"pad_token_id": None, "sliding_window": window}

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        # PaddleNLP's own Mistral ignores the window.
        return super().export_config(config, kind) | ({} if origin_of(config) else {"sliding_window": None})

    def export_array(self, name: str, array: np.ndarray, config: PretrainedConfig) -> np.ndarray:
        if name.endswith("embed_tokens.weight") and config.pad_token_id is not None:
            array = array.copy()
            array[config.pad_token_id] = 0
        return super().export_array(name, array, config)

    def match_transformers(self, model: PretrainedModel) -> None:
        if model.config.sliding_window:
            apply_sliding_window(model, model.config.sliding_window)
