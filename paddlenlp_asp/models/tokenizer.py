"""Tokenizers that PaddleNLP's `AutoTokenizer` cannot load, in classes that it can load again once saved."""

from pathlib import Path
from typing import Any

from paddlenlp import transformers
from paddlenlp.transformers.bert.tokenizer_fast import BertTokenizerFast

from ..errors import ASPError
from ..files import read_optional_json
from .source import Name, find_folder

_VOCABULARY_FILES = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tokenizer_config.json")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def load_tokenizer(name_or_path: Name) -> Any:
    """Return the tokenizer of a PaddleNLP or Hugging Face model, by hub name or folder."""
    folder = find_folder(name_or_path, weights=False)
    tokenizer = tokenizer_in(folder) if folder else transformers.AutoTokenizer.from_pretrained(name_or_path)
    if tokenizer is None:
        raise ASPError(f"{name_or_path} has no tokenizer files.")
    return tokenizer


def copy_tokenizer(checkpoint: str | None, folder: Path) -> Any:
    """Copy the checkpoint's tokenizer, if any, to `folder` and return it. The checkpoint may be deleted."""
    tokenizer = tokenizer_in(Path(checkpoint)) if checkpoint else None
    if tokenizer is None:
        return None
    tokenizer.save_pretrained(str(folder))
    return type(tokenizer).from_pretrained(str(folder))


def tokenizer_in(folder: Path) -> Any:
    """Return the folder's tokenizer, or None if it has none."""
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        return None
    config = read_optional_json(folder / "config.json")
    try:
        tokenizer = _load(folder, config)
    except ASPError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise ASPError(f"Cannot load the tokenizer in {folder}: {error}") from None
    if tokenizer is False:
        raise ASPError(f"Cannot load the tokenizer in {folder}: its vocabulary file is damaged.")
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _load(folder: Path, config: dict[str, Any]) -> Any:
    settings = read_optional_json(folder / "tokenizer_config.json")
    model_type = config.get("model_type")
    saved_by_paddlenlp = "paddlenlp_version" in config and "tokenizer_class" in settings
    if not saved_by_paddlenlp and model_type == "bert" and (folder / "vocab.txt").is_file():
        return transformers.BertTokenizer.from_pretrained(str(folder))
    if saved_by_paddlenlp or not (folder / "tokenizer.json").is_file():
        return transformers.AutoTokenizer.from_pretrained(str(folder))
    if model_type == "bert":
        return BertTokenizerFast.from_pretrained(str(folder))
    # tokenizer.json describes itself completely, whatever class Hugging Face names for it.
    tokenizer = transformers.PretrainedTokenizerFast.from_pretrained(
        str(folder), model_input_names=["input_ids", "attention_mask"]
    )
    for name in _SPECIAL_TOKENS:
        index = config.get(f"{name}_id")
        if getattr(tokenizer, f"{name}_id") is None and isinstance(index, int):
            setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(index))
    return tokenizer
