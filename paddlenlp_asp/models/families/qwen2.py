"""Qwen2, which has Llama's names and settings."""

from paddlenlp.transformers import Qwen2Config

from .base import same
from .llama import Llama


class Qwen2(Llama):
    title, hf_type, config_class = "Qwen2", "qwen2", Qwen2Config
    classes = same("Qwen2Model", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification")
    paddle_only = {}
    rope_scalings = ()
