"""Tokenizers that PaddleNLP's `AutoTokenizer` cannot load, in classes that it can load again once saved."""

import re
from pathlib import Path
from typing import Any

from paddlenlp import transformers
from paddlenlp.transformers.bert.tokenizer_fast import BertTokenizerFast
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

from ..errors import ASPError, warn_once
from ..files import read_optional_json
from ..storage.side_files import VOCABULARY_FILES
from . import origin
from .chat_template import load_chat_template
from .families import FAMILIES
from .families.encoder import Encoder
from .source import Name, find_folder
from .tokenizer_source import BorrowedToken, remember_source

PROBE = "The  Sparse model costs $1,024.50,\n\tin 中文 or café."
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token")
# Many repositories leave an encoder's special tokens to the defaults of its class in transformers.
_ENCODER_TOKENS = {
    "cls_token": ("<s>", "[CLS]"),
    "sep_token": ("</s>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]"),
    "mask_token": ("<mask>", "[MASK]"),
    "unk_token": ("[UNK]", "<unk>"),
}
_WITH_BERT_TOKENIZER = ("bert", "distilbert", "electra", "ernie")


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
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        return None
    config = read_optional_json(folder / "config.json")
    try:
        tokenizer = _load(folder, config)
        if tokenizer is not False:
            remember_source(tokenizer, folder)
    except ASPError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise ASPError(f"Cannot load the tokenizer in {folder}: {error}") from None
    if tokenizer is False:
        raise ASPError(f"Cannot load the tokenizer in {folder}: its vocabulary file is damaged.")
    if tokenizer.pad_token_id is None and (token := _stand_in_for_padding(tokenizer, config)):
        tokenizer.pad_token = BorrowedToken(token)
    if not tokenizer.is_fast and (added := list(tokenizer.get_added_vocab())):
        # PaddleNLP loads the ids of added tokens, but would still cut their text into pieces.
        tokenizer.add_tokens(added, special_tokens=True)
    load_chat_template(tokenizer, folder)
    return tokenizer


def _stand_in_for_padding(tokenizer: Any, config: dict[str, Any]) -> str | None:
    """Return the token that Hugging Face's config pads with, or else the end-of-text token."""
    if "paddlenlp_version" in config:
        config = config.get(origin.KEY, {}).get("config", {})
    index = config.get("pad_token_id")
    is_known = isinstance(index, int) and 0 <= index < len(tokenizer)
    return (
        tokenizer.convert_ids_to_tokens(index) if is_known else tokenizer.special_tokens_map.get("eos_token")
    )


def _load(folder: Path, config: dict[str, Any]) -> Any:
    settings = read_optional_json(folder / "tokenizer_config.json")
    model_type = str(config.get("model_type"))
    # The template is loaded afterwards, so that one which does not compile costs only itself.
    options: dict[str, Any] = {"chat_template": None} if "chat_template" in settings else {}
    if "paddlenlp_version" in config and "tokenizer_class" in settings:
        # AutoTokenizer does not know all of PaddleNLP's own classes.
        saved_class = getattr(transformers, str(settings["tokenizer_class"]), transformers.AutoTokenizer)
        return saved_class.from_pretrained(str(folder), **options)

    family, complete = FAMILIES.get(model_type), folder / "tokenizer.json"
    options["model_input_names"] = list(family.model_inputs if family else ("input_ids", "attention_mask"))
    if settings.get("tokenizer_class") == "BertJapaneseTokenizer":
        return transformers.BertJapaneseTokenizer.from_pretrained(str(folder), **options)
    if model_type in _WITH_BERT_TOKENIZER and _is_plain_bert(folder, settings):
        return transformers.BertTokenizer.from_pretrained(str(folder), **options)
    if model_type == "bert" and read_optional_json(complete).get("model", {}).get("type") == "WordPiece":
        return BertTokenizerFast.from_pretrained(str(folder), **options)
    if model_type == "roberta" and not complete.is_file() and (folder / "merges.txt").is_file():
        options["tokenizer_object"] = _roberta_backend(folder, settings)
    elif (
        not complete.is_file()
        and model_type in ("llama", "mistral")
        and (folder / "tokenizer.model").is_file()
    ):
        # PaddleNLP looks for this file under another name.
        return transformers.LlamaTokenizer.from_pretrained(
            str(folder), vocab_file=str(folder / "tokenizer.model"), **options
        )
    elif not complete.is_file():
        older = {"mpnet": transformers.MPNetTokenizer, "xlm-roberta": transformers.XLMRobertaTokenizer}
        older["deberta-v2"] = transformers.DebertaV2Tokenizer
        if model_type in older:
            return older[model_type].from_pretrained(str(folder), **options)
        return transformers.AutoTokenizer.from_pretrained(str(folder))
    # tokenizer.json describes itself completely, whatever class Hugging Face names for it.
    tokenizer = transformers.PretrainedTokenizerFast.from_pretrained(str(folder), **options)
    tokenizer.init_kwargs.pop("tokenizer_object", None)
    for name, choices in _ENCODER_TOKENS.items() if isinstance(family, Encoder) else ():
        known = [token for token in choices if tokenizer.backend_tokenizer.token_to_id(token) is not None]
        if known and name not in tokenizer.special_tokens_map:
            setattr(tokenizer, name, known[0])
    for name in _SPECIAL_TOKENS:
        index = config.get(f"{name}_id")
        if getattr(tokenizer, f"{name}_id") is None and isinstance(index, int):
            setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(index))
    return tokenizer


def _roberta_backend(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    """Build it from the older two files. PaddleNLP's own class does not split text in the same way."""
    spaced = bool(settings.get("add_prefix_space"))
    pieces = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), spaced)
    backend = Tokenizer.from_str(pieces.to_str())
    backend.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    end, start = ((token, backend.token_to_id(token)) for token in ("</s>", "<s>"))
    backend.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=spaced)
    return backend


def _is_plain_bert(folder: Path, settings: dict[str, Any]) -> bool:
    """Return whether `vocab.txt` says all. Release 5 of transformers lists added tokens only elsewhere."""
    if not (folder / "vocab.txt").is_file():
        return False
    if not (complete := read_optional_json(folder / "tokenizer.json")):
        if not re.match(
            "(Bert|DistilBert|Electra|Ernie)Tokenizer",
            kind := settings.get("tokenizer_class") or "BertTokenizer",
        ):
            warn_once(f"Reading the {kind} in {folder} as a BertTokenizer, which may give other ids.")
        return True
    vocabulary = complete.get("model", {}).get("vocab", {})
    added = [token for token in complete.get("added_tokens", ()) if token["content"] not in vocabulary]
    return complete.get("model", {}).get("type", "WordPiece") == "WordPiece" and not added
