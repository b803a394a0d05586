"""A tokenizer as one `tokenizer.json`, which is all that `transformers` and `tokenizers` need."""

import json
import tempfile
from base64 import b64encode
from pathlib import Path
from typing import Any

from paddlenlp.transformers import Llama3Tokenizer, LlamaTokenizer
from paddlenlp.transformers.convert_slow_tokenizer import (
    SentencePieceExtractor,
    TikTokenConverter,
    convert_slow_tokenizer,
)
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from ..errors import ASPError

_PROBE = "The  Sparse model costs $1,024.50,\n\tin 中文 or café."


def write_tokenizer(tokenizer: Any, config: Any, folder: Path) -> None:
    """Write the tokenizer's files. If it cannot be converted, raise before anything is written."""
    backend = tokenizer.backend_tokenizer if tokenizer.is_fast else _converted(tokenizer)
    backend.no_padding()
    backend.no_truncation()
    if backend.encode(_PROBE).ids != tokenizer(_PROBE)["input_ids"]:
        raise ASPError(f"The {type(tokenizer).__name__} cannot be exported: its copy gives other ids.")
    backend.save(str(folder / "tokenizer.json"))
    special = {
        name: list(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in tokenizer.special_tokens_map.items()
    }
    segments = ["token_type_ids"] if config.model_type == "bert" else []
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "padding_side": tokenizer.padding_side,
        "model_max_length": config.max_position_embeddings,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        **special,
    }
    if isinstance(template := tokenizer.init_kwargs.get("chat_template"), str):
        settings["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _converted(tokenizer: Any) -> Tokenizer:
    if isinstance(tokenizer, LlamaTokenizer):
        return _from_sentencepiece(tokenizer)
    if isinstance(tokenizer, Llama3Tokenizer):
        return _from_tiktoken(tokenizer)
    try:
        return convert_slow_tokenizer(tokenizer)
    except (ValueError, AttributeError, ImportError) as error:
        cause = str(error).split(",")[0]
        raise ASPError(f"The {type(tokenizer).__name__} cannot be exported: {cause}") from None


def _from_sentencepiece(tokenizer: LlamaTokenizer) -> Tokenizer:
    """Convert it here. PaddleNLP's converter clashes with protobuf, and adds a space but no start token."""
    pieces = tokenizer.sp_model
    scores = [(pieces.id_to_piece(index), pieces.get_score(index)) for index in range(len(pieces))]
    vocabulary, merges = SentencePieceExtractor(tokenizer.vocab_file).extract(scores)
    unknown = pieces.id_to_piece(pieces.unk_id())
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    for token in sorted(tokenizer.get_added_vocab(), key=tokenizer.convert_tokens_to_ids):
        backend.add_tokens([AddedToken(token, normalized=False)])
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in tokenizer.all_special_tokens])
    prefix = [normalizers.Prepend("▁")] if tokenizer.tokenize("a")[0].startswith("▁") else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", len(prefix), 0)])
    return _with_start_and_end(backend, tokenizer)


def _from_tiktoken(tokenizer: Llama3Tokenizer) -> Tokenizer:
    """Convert it through a temporary file, because PaddleNLP's converter wants one that this class lacks."""
    with tempfile.NamedTemporaryFile() as file:
        for token, rank in tokenizer.mergeable_ranks.items():
            file.write(b"%s %d\n" % (b64encode(token), rank))
        file.flush()
        converter = TikTokenConverter(file.name, additional_special_tokens=list(tokenizer.special_tokens))
        backend = converter.converted()
    backend.normalizer = normalizers.NFC()
    return _with_start_and_end(backend, tokenizer)


def _with_start_and_end(backend: Tokenizer, tokenizer: Any) -> Tokenizer:
    start = [tokenizer.bos_token] if tokenizer.add_bos_token else []
    end = [tokenizer.eos_token] if tokenizer.add_eos_token else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", "$B", *end],
        special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in {*start, *end}],
    )
    return backend
