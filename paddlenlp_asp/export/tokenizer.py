"""A tokenizer as one `tokenizer.json`, which describes itself whole to `transformers` and `tokenizers`."""

import json
import tempfile
from base64 import b64encode
from pathlib import Path
from typing import Any

import tokenizers
from paddlenlp.transformers import Llama3Tokenizer, LlamaTokenizer
from paddlenlp.transformers.convert_slow_tokenizer import (
    SentencePieceExtractor,
    TikTokenConverter,
    convert_slow_tokenizer,
)
from tokenizers import decoders, models, normalizers, processors

from ..errors import ASPError

_PROBE = "The  Sparse model costs $1,024.50,\n\tin 中文 or café."


def write_tokenizer(tokenizer: Any, config: Any, folder: Path) -> None:
    """Raises, before it writes, for one that cannot be converted."""
    backend = tokenizer.backend_tokenizer if tokenizer.is_fast else _converted(tokenizer)
    backend.no_padding()
    backend.no_truncation()
    if backend.encode(_PROBE).ids != tokenizer(_PROBE)["input_ids"]:
        raise ASPError(
            f"The {type(tokenizer).__name__} cannot be exported: as tokenizer.json it gives other ids."
        )
    backend.save(str(folder / "tokenizer.json"))
    special = {
        name: [str(one) for one in value] if isinstance(value, list) else str(value)
        for name, value in tokenizer.special_tokens_map.items()
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "padding_side": tokenizer.padding_side,
        "model_max_length": config.max_position_embeddings,
        "model_input_names": [
            "input_ids",
            *["token_type_ids"] * (config.model_type == "bert"),
            "attention_mask",
        ],
        **special,
    }
    if isinstance(template := tokenizer.init_kwargs.get("chat_template"), str):
        settings["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _converted(tokenizer: Any) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, LlamaTokenizer):
        return _from_sentencepiece(tokenizer)
    if isinstance(tokenizer, Llama3Tokenizer):
        return _from_tiktoken(tokenizer)
    try:
        return convert_slow_tokenizer(tokenizer)
    except (ValueError, AttributeError, ImportError) as error:
        raise ASPError(
            f"The {type(tokenizer).__name__} cannot be exported: {str(error).split(',')[0]}"
        ) from None


def _from_sentencepiece(tokenizer: LlamaTokenizer) -> tokenizers.Tokenizer:
    """PaddleNLP's converter clashes with protobuf, always adds a space, and never the start token."""
    pieces = tokenizer.sp_model
    scores = [(pieces.id_to_piece(index), pieces.get_score(index)) for index in range(len(pieces))]
    vocabulary, merges = SentencePieceExtractor(tokenizer.vocab_file).extract(scores)
    unknown = pieces.id_to_piece(pieces.unk_id())
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    for token in sorted(tokenizer.get_added_vocab(), key=tokenizer.convert_tokens_to_ids):
        backend.add_tokens([tokenizers.AddedToken(token, normalized=False)])
    backend.add_special_tokens(
        [tokenizers.AddedToken(one, normalized=False) for one in tokenizer.all_special_tokens]
    )
    spaced = tokenizer.tokenize("a")[0].startswith("▁")
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * spaced, normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", int(spaced), 0),
        ]
    )
    return _with_start_and_end(backend, tokenizer)


def _from_tiktoken(tokenizer: Llama3Tokenizer) -> tokenizers.Tokenizer:
    """PaddleNLP's converter asks for a file that this class does not keep."""
    with tempfile.NamedTemporaryFile() as ranks:
        ranks.writelines(
            b"%s %d\n" % (b64encode(token), rank) for token, rank in tokenizer.mergeable_ranks.items()
        )
        ranks.flush()
        backend = TikTokenConverter(
            ranks.name, additional_special_tokens=list(tokenizer.special_tokens)
        ).converted()
    backend.normalizer = normalizers.NFC()
    return _with_start_and_end(backend, tokenizer)


def _with_start_and_end(backend: tokenizers.Tokenizer, tokenizer: Any) -> tokenizers.Tokenizer:
    start, end = (
        [tokenizer.bos_token] * tokenizer.add_bos_token,
        [tokenizer.eos_token] * tokenizer.add_eos_token,
    )
    backend.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", "$B", *end],
        special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in {*start, *end}],
    )
    return backend
