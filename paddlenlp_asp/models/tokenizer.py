"""Tokenizers that PaddleNLP's `AutoTokenizer` cannot load, in classes that it can load again once saved."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from paddlenlp import transformers
from paddlenlp.transformers.bert.tokenizer_fast import BertTokenizerFast
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

from ..checkpoint.side_files import CHAT_TEMPLATE
from ..errors import ASPError, warn_once
from ..files import open_text, read_json, read_optional_json
from .families import FAMILIES
from .families.encoder import Encoder
from .source import Name, find_folder

_VOCABULARY_FILES = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tokenizer_config.json")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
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
    _load_chat_template(tokenizer, folder)
    return tokenizer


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
    if model_type in _WITH_BERT_TOKENIZER and (folder / "vocab.txt").is_file():
        return transformers.BertTokenizer.from_pretrained(str(folder), **options)
    if model_type == "bert" and read_optional_json(complete).get("model", {}).get("type") == "WordPiece":
        return BertTokenizerFast.from_pretrained(str(folder), **options)
    if model_type == "roberta" and not complete.is_file() and (folder / "merges.txt").is_file():
        options["tokenizer_object"] = _roberta_backend(folder, settings)
    elif not complete.is_file():
        older = {"mpnet": transformers.MPNetTokenizer, "xlm-roberta": transformers.XLMRobertaTokenizer}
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


def _load_chat_template(tokenizer: Any, folder: Path) -> None:
    """Load it as `transformers` does, where the file comes before the setting."""
    stored = (
        read_json(path).get("chat_template") if (path := folder / "tokenizer_config.json").is_file() else None
    )
    if (folder / CHAT_TEMPLATE).is_file():
        with open_text(folder / CHAT_TEMPLATE, "utf-8") as file:
            stored = file.read()
    if stored is None:
        return
    # This makes the tokenizer save it.
    tokenizer.init_kwargs["chat_template"] = template = stored
    if isinstance(stored, list):
        template = next((named["template"] for named in stored if named["name"] == "default"), "")
    try:
        if not tokenizer.chat_template:
            # Unlike transformers, PaddleNLP would render the line break that ends a file.
            tokenizer.init_chat_template(
                template.removesuffix("\n") if isinstance(template, str) else template
            )
    except TemplateSyntaxError:
        warn_once(f"PaddleNLP cannot compile the chat template of {folder}. It is kept, but cannot be used.")
