"""A tokenizer as one `tokenizer.json`, which is all that `transformers` and `tokenizers` need."""

import tempfile
from base64 import b64encode
from pathlib import Path
from typing import Any

from paddlenlp.transformers import (
    BertJapaneseTokenizer,
    DebertaV2Tokenizer,
    Llama3Tokenizer,
    LlamaTokenizer,
    RobertaBPETokenizer,
    XLMRobertaTokenizer,
)
from paddlenlp.transformers.convert_slow_tokenizer import (
    BertConverter,
    SentencePieceExtractor,
    TikTokenConverter,
    convert_slow_tokenizer,
)
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from ..errors import ASPError
from ..files import write_json
from ..models.config import longest_input, text_inputs
from ..models.tokenizer import (
    PROBE,
    own_limits,
    own_settings,
    set_limits,
    without_borrowed_token,
    write_source_files,
)

# transformers builds these from their vocabulary files, by itself.
_READ_AS_THEY_ARE = {
    RobertaBPETokenizer: "RobertaTokenizer",
    XLMRobertaTokenizer: "XLMRobertaTokenizer",
    DebertaV2Tokenizer: "DebertaV2Tokenizer",
    BertJapaneseTokenizer: "BertJapaneseTokenizer",
}
# The settings that describe the files as they were.
_OUTDATED = ("added_tokens_decoder", "auto_map", "backend", "from_slow", "init_class", "tokenizer_object")


def write_tokenizer(tokenizer: Any, config: Any, folder: Path) -> None:
    """Write the tokenizer's files. If it cannot be converted, raise before anything is written."""
    hf_class = _READ_AS_THEY_ARE.get(type(tokenizer))
    backend = None if hf_class else _backend(tokenizer)
    write_source_files(tokenizer, folder)
    if backend is None:
        tokenizer.save_resources(str(folder))
    else:
        backend.save(str(folder / "tokenizer.json"))
    settings = {name: value for name, value in own_settings(tokenizer).items() if name not in _OUTDATED}
    with without_borrowed_token(tokenizer):
        special_tokens = tokenizer.special_tokens_map
    for name, value in special_tokens.items():
        settings[name] = list(map(str, value)) if isinstance(value, list) else str(value)
    settings |= {
        "tokenizer_class": hf_class or "PreTrainedTokenizerFast",
        "padding_side": tokenizer.padding_side,
        "model_max_length": min(tokenizer.model_max_length, longest_input(config)),
        "model_input_names": text_inputs(config),
    }
    write_json(folder / "tokenizer_config.json", settings)


def _backend(tokenizer: Any) -> Tokenizer:
    backend = tokenizer.backend_tokenizer if tokenizer.is_fast else _converted(tokenizer)
    set_limits(backend, (None, None))
    probes = [(PROBE,), (PROBE, PROBE)] if hasattr(tokenizer, "basic_tokenizer") else [(PROBE,)]
    if any(backend.encode(*texts).ids != tokenizer.encode(*texts)["input_ids"] for texts in probes):
        raise ASPError(f"The {type(tokenizer).__name__} cannot be exported: its copy gives other ids.")
    set_limits(backend, own_limits(tokenizer))
    return backend


def _converted(tokenizer: Any) -> Tokenizer:
    if isinstance(tokenizer, LlamaTokenizer):
        return _from_sentencepiece(tokenizer)
    if isinstance(tokenizer, Llama3Tokenizer):
        return _from_tiktoken(tokenizer)
    if hasattr(tokenizer, "wordpiece_tokenizer"):
        return _from_wordpiece(tokenizer)
    try:
        return convert_slow_tokenizer(tokenizer)
    except (ValueError, AttributeError, ImportError) as error:
        cause = str(error).split(",")[0]
        raise ASPError(f"The {type(tokenizer).__name__} cannot be exported: {cause}") from None


def _from_wordpiece(tokenizer: Any) -> Tokenizer:
    """Convert any of the many classes that work like BERT's. MPNet's puts two separators in a pair."""
    backend = BertConverter(tokenizer).converted()
    start, end = ((token, backend.token_to_id(token)) for token in (tokenizer.cls_token, tokenizer.sep_token))
    if tokenizer.build_inputs_with_special_tokens([start[1]], [start[1]]).count(end[1]) > 2:
        backend.post_processor = processors.RobertaProcessing(end, start, False, False)
    for token in sorted(tokenizer.get_added_vocab(), key=tokenizer.convert_tokens_to_ids):
        if token not in tokenizer.all_special_tokens:
            backend.add_tokens([token])
    backend.add_special_tokens(tokenizer.all_special_tokens)
    return backend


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
