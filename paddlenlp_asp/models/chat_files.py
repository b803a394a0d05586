"""The files that a chat model needs beside its weights and tokenizer, which PaddleNLP does not save."""

import json
import shutil
from pathlib import Path

from ..files import read_json, read_optional_json
from .source import find_folder

# The settings that mean the same to PaddleNLP and to transformers.
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_GENERATION = ("bos_token_id", "eos_token_id", "pad_token_id", "max_new_tokens", *_SAMPLING)


def copy_chat_files(name: str, folder: Path, generation: bool) -> None:
    """Copy the chat template of the model `name`, and with `generation` its settings for generating."""
    if not (source := find_folder(name, weights=False)):
        return
    if (template := source / "chat_template.jinja").is_file():
        shutil.copyfile(template, folder / template.name)
    if generation and (path := source / "generation_config.json").is_file():
        settings = read_optional_json(folder / path.name)
        settings |= {key: value for key, value in read_json(path).items() if key in _GENERATION}
        (folder / path.name).write_text(json.dumps(settings, indent=2) + "\n")
