"""What a chat model needs beside its weights and tokenizer, and PaddleNLP's own saving leaves behind."""

import json
import shutil
from pathlib import Path

from ..files import read_json
from .source import find_folder

# The settings that mean the same to PaddleNLP and to transformers.
_GENERATION = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "max_new_tokens",
)


def copy_chat_files(name: str, folder: Path, generation: bool) -> None:
    """From the model `name`: its chat template, and with `generation` its settings for generating."""
    if not (source := find_folder(name, weights=False)):
        return
    if (template := source / "chat_template.jinja").is_file():
        shutil.copyfile(template, folder / template.name)
    if generation and (path := source / "generation_config.json").is_file():
        settings = read_json(folder / path.name) if (folder / path.name).is_file() else {}
        settings |= {key: value for key, value in read_json(path).items() if key in _GENERATION}
        (folder / path.name).write_text(json.dumps(settings, indent=2) + "\n")
