"""Loading a tokenizer, so that it gives the ids of `transformers` and is saved as it was loaded.

PaddleNLP's `AutoTokenizer` cannot load many of Hugging Face's tokenizers. They get a class here that it can
load again once they are saved. A save holds nothing of the run that used the tokenizer, although each call of
a fast tokenizer leaves its truncation and padding in the backend.
"""

import json
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paddlenlp import transformers
from paddlenlp.transformers import (
    AutoTokenizer,
    BertJapaneseTokenizer,
    BertTokenizer,
    DebertaV2Tokenizer,
    LlamaTokenizer,
    MPNetTokenizer,
    PretrainedTokenizerFast,
    XLMRobertaTokenizer,
)
from paddlenlp.transformers.bert.tokenizer_fast import BertTokenizerFast
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

from ..errors import ASPError, explaining, warn_once
from ..files import Json, read_optional_json
from ..runtime.patching import replaced
from ..storage.side_files import TOKENIZER_FILES, VOCABULARY_FILES, matches, side_files_in
from . import origin
from .chat_template import load_chat_template
from .families import FAMILIES
from .families.base import ModelFamily
from .families.encoder import Encoder
from .source import Name, find_folder

PROBE = "The  Sparse model costs $1,024.50,\n\tin 中文 or café."
"""A text whose ids tell two tokenizers apart."""
Limits = tuple[Json | None, Json | None]
"""A backend's truncation and its padding."""

# The classes for a folder that has a vocabulary file, but no tokenizer.json.
_SLOW_CLASSES = {
    "mpnet": MPNetTokenizer,
    "xlm-roberta": XLMRobertaTokenizer,
    "deberta-v2": DebertaV2Tokenizer,
}
# Many repositories leave an encoder's special tokens to the defaults of its class in transformers.
_ENCODER_TOKENS = {
    "cls_token": ("<s>", "[CLS]"),
    "sep_token": ("</s>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]"),
    "mask_token": ("<mask>", "[MASK]"),
    "unk_token": ("[UNK]", "<unk>"),
}


class _BorrowedToken(str):
    """The padding token of a tokenizer that has none of its own. It pads batches, and is never saved."""


@dataclass(frozen=True)
class _Source:
    """What a tokenizer was when it was loaded."""

    files: dict[str, bytes]
    vocabulary_size: int
    limits: Limits


def load_tokenizer(name_or_path: Name) -> PretrainedTokenizerBase:
    """Load the tokenizer of a PaddleNLP or Hugging Face model, without downloading its weights.

    Args:
        name_or_path: The model's folder, or its name on Hugging Face or on PaddleNLP's hub.

    Returns:
        The tokenizer, with its chat template. One without a padding token borrows its end-of-text token.
    """
    folder = find_folder(name_or_path, weights=False)
    tokenizer = tokenizer_in(folder) if folder else AutoTokenizer.from_pretrained(name_or_path)
    if tokenizer is None:
        raise ASPError(f"{name_or_path} has no tokenizer files.")
    return tokenizer


def copy_tokenizer(checkpoint: str | None, folder: Path) -> PretrainedTokenizerBase | None:
    """Copy a checkpoint's tokenizer, so that it can still be saved after the run has deleted the checkpoint.

    Args:
        checkpoint: The checkpoint that the run resumes from, or None.
        folder: Where to write the copy.

    Returns:
        The copy, or None if there is no checkpoint or it has no tokenizer.
    """
    tokenizer = tokenizer_in(Path(checkpoint)) if checkpoint else None
    if tokenizer is None:
        return None
    tokenizer.save_pretrained(folder)
    return type(tokenizer).from_pretrained(str(folder))


def tokenizer_in(folder: Path) -> PretrainedTokenizerBase | None:
    """Load the folder's tokenizer, or return None if it has none."""
    if not any(matches(path.name, VOCABULARY_FILES) for path in folder.glob("*")):
        return None
    config = read_optional_json(folder / "config.json")
    with explaining(f"Cannot load the tokenizer in {folder}"):
        tokenizer = _load(folder, config)
        # This is how PaddleNLP reports a sentencepiece model that it cannot read.
        if tokenizer is False:
            raise ValueError("its vocabulary file is damaged.")
        _remember_source(tokenizer, folder)
    if tokenizer.pad_token_id is None:
        _borrow_padding_token(tokenizer, config)
    if not tokenizer.is_fast:
        # PaddleNLP loads the ids of added tokens, but would still cut their text into pieces.
        tokenizer.add_tokens(list(tokenizer.get_added_vocab()), special_tokens=True)
    load_chat_template(tokenizer, folder)
    return tokenizer


def _load(folder: Path, config: Json) -> PretrainedTokenizerBase:
    """Choose the class for the folder's files, and load them."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    saved_class = settings.get("tokenizer_class")
    options: Json = {}
    if "chat_template" in settings:
        # The template is loaded afterwards, so that one which does not compile costs only itself.
        options["chat_template"] = None
    if "paddlenlp_version" in config and saved_class:
        # AutoTokenizer does not know all of PaddleNLP's own classes.
        return getattr(transformers, saved_class, AutoTokenizer).from_pretrained(str(folder), **options)

    model_type = config.get("model_type")
    backend = read_optional_json(folder / "tokenizer.json")
    family = FAMILIES.get(str(model_type), ModelFamily)
    if saved_class == "BertJapaneseTokenizer":
        tokenizer_class = BertJapaneseTokenizer
    elif model_type in ("bert", "distilbert", "electra", "ernie") and _is_plain_bert(
        folder, backend, saved_class
    ):
        tokenizer_class = BertTokenizer
    elif model_type == "bert" and backend.get("model", {}).get("type") == "WordPiece":
        tokenizer_class = BertTokenizerFast
    elif backend:
        # This file describes itself completely, whatever class Hugging Face names for it.
        tokenizer_class = PretrainedTokenizerFast
    elif model_type == "roberta" and (folder / "merges.txt").is_file():
        tokenizer_class = PretrainedTokenizerFast
        options["tokenizer_object"] = _roberta_backend(folder, bool(settings.get("add_prefix_space")))
    elif model_type in ("llama", "mistral") and (folder / "tokenizer.model").is_file():
        tokenizer_class = LlamaTokenizer
        # PaddleNLP looks for this file under another name.
        options["vocab_file"] = str(folder / "tokenizer.model")
    elif model_type in _SLOW_CLASSES:
        tokenizer_class = _SLOW_CLASSES[model_type]
    else:
        return AutoTokenizer.from_pretrained(str(folder))
    options["model_input_names"] = list(family.model_inputs)
    tokenizer = tokenizer_class.from_pretrained(str(folder), **options)
    if tokenizer_class is PretrainedTokenizerFast:
        tokenizer.init_kwargs.pop("tokenizer_object", None)
        _fill_in_special_tokens(tokenizer, config, isinstance(family, Encoder))
    return tokenizer


def _is_plain_bert(folder: Path, backend: Json, saved_class: str | None) -> bool:
    """Return whether `vocab.txt` describes the whole tokenizer. `backend` is the `tokenizer.json`, if any."""
    if not (folder / "vocab.txt").is_file():
        return False
    if not backend and saved_class and not re.match("(Bert|DistilBert|Electra|Ernie)Tokenizer", saved_class):
        warn_once(f"Reading the {saved_class} in {folder} as a BertTokenizer, which may give other ids.")
    model = backend.get("model", {})
    if model.get("type", "WordPiece") != "WordPiece":
        return False
    # Release 5 of transformers lists added tokens only in tokenizer.json.
    return all(token["content"] in model["vocab"] for token in backend.get("added_tokens", ()))


def _roberta_backend(folder: Path, add_prefix_space: bool) -> Tokenizer:
    """Build it from the older two files. PaddleNLP's own class does not split text in the same way."""
    pieces = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), add_prefix_space)
    backend = Tokenizer.from_str(pieces.to_str())
    backend.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    backend.post_processor = processors.RobertaProcessing(
        sep=("</s>", backend.token_to_id("</s>")),
        cls=("<s>", backend.token_to_id("<s>")),
        add_prefix_space=add_prefix_space,
    )
    return backend


def _fill_in_special_tokens(tokenizer: PretrainedTokenizerFast, config: Json, is_encoder: bool) -> None:
    """Set the special tokens that the tokenizer's files do not name, as `transformers` does."""
    if is_encoder:
        for name, spellings in _ENCODER_TOKENS.items():
            for token in spellings:
                is_known = tokenizer.backend_tokenizer.token_to_id(token) is not None
                if is_known and name not in tokenizer.special_tokens_map:
                    setattr(tokenizer, name, token)
    for name in ("bos_token", "eos_token", "unk_token"):
        index = config.get(f"{name}_id")
        if getattr(tokenizer, f"{name}_id") is None and isinstance(index, int):
            setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(index))


def _borrow_padding_token(tokenizer: PretrainedTokenizerBase, config: Json) -> None:
    """Pad with the token that Hugging Face's config names, or else with the end-of-text token."""
    if "paddlenlp_version" in config:
        config = config.get(origin.KEY, {}).get("config", {})
    index = config.get("pad_token_id")
    token = tokenizer.special_tokens_map.get("eos_token")
    if isinstance(index, int) and 0 <= index < len(tokenizer):
        token = tokenizer.convert_ids_to_tokens(index)
    if token:
        tokenizer.pad_token = _BorrowedToken(token)


def _remember_source(tokenizer: PretrainedTokenizerBase, folder: Path) -> None:
    """Keep the tokenizer's files in memory, and make `save_pretrained` write them again."""
    files = {
        name: (folder / name).read_bytes() for name in side_files_in(folder) if matches(name, TOKENIZER_FILES)
    }
    saved = json.loads(files.get("tokenizer.json", "{}"))
    # The library reads the limits, from a copy that has no vocabulary to build.
    copy = {name: saved.get(name) for name in ("truncation", "padding")}
    copy["model"] = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    backend = Tokenizer.from_str(json.dumps(copy))
    tokenizer.asp_source = _Source(files, len(tokenizer), (backend.truncation, backend.padding))
    tokenizer.save_pretrained = partial(_save_as_loaded, tokenizer)


def _save_as_loaded(
    tokenizer: PretrainedTokenizerBase, save_directory: str | Path, *args: object, **kwargs: object
) -> tuple[str, ...]:
    """Stand in for `save_pretrained`, and leave out the run's limits, paths and borrowed token."""
    write_source_files(tokenizer, Path(save_directory))
    if tokenizer.is_fast:
        set_limits(tokenizer.backend_tokenizer, own_limits(tokenizer))
    # PaddleNLP copies the vocabulary from these paths, and does not write them down.
    paths = {
        name: path for name, path in tokenizer.init_kwargs.items() if name in tokenizer.resource_files_names
    }
    with (
        without_borrowed_token(tokenizer),
        replaced(tokenizer, "init_kwargs", own_settings(tokenizer) | paths),
    ):
        return type(tokenizer).save_pretrained(tokenizer, save_directory, *args, **kwargs)


def write_source_files(tokenizer: PretrainedTokenizerBase, folder: Path) -> None:
    """Write the files that the tokenizer came from, for other libraries, unless it has more tokens now."""
    folder.mkdir(parents=True, exist_ok=True)
    source = getattr(tokenizer, "asp_source", None)
    if source and source.vocabulary_size == len(tokenizer):
        for name, content in source.files.items():
            (folder / name).write_bytes(content)


def own_limits(tokenizer: PretrainedTokenizerBase) -> Limits:
    """Return the truncation and the padding in the `tokenizer.json` that the tokenizer came from."""
    return tokenizer.asp_source.limits if hasattr(tokenizer, "asp_source") else (None, None)


def set_limits(backend: Tokenizer, limits: Limits) -> None:
    """Replace the truncation and the padding of a fast tokenizer's backend."""
    truncation, padding = limits
    backend.no_truncation()
    backend.no_padding()
    if truncation:
        backend.enable_truncation(**truncation)
    if padding:
        backend.enable_padding(**padding)


def own_settings(tokenizer: PretrainedTokenizerBase) -> Json:
    """Return the tokenizer's settings, without the paths that it was loaded from."""
    return {
        name: value
        for name, value in tokenizer.init_kwargs.items()
        if not name.endswith(("_file", "name_or_path"))
    }


def without_borrowed_token(tokenizer: PretrainedTokenizerBase) -> AbstractContextManager[None]:
    """Take a borrowed padding token away for the length of a `with` block."""
    # The public attribute turns the token into a plain str.
    if isinstance(tokenizer._pad_token, _BorrowedToken):
        return replaced(tokenizer, "_pad_token", None)
    return nullcontext()
