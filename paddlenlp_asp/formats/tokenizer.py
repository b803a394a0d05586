"""A tokenizer as one `tokenizer.json`, which is all that `transformers` and `tokenizers` need."""

import tempfile
from base64 import b64encode
from pathlib import Path

from paddlenlp.transformers import (
    BertJapaneseTokenizer,
    DebertaV2Tokenizer,
    Llama3Tokenizer,
    LlamaTokenizer,
    PretrainedConfig,
    RobertaBPETokenizer,
    XLMRobertaTokenizer,
)
from paddlenlp.transformers.convert_slow_tokenizer import (
    BertConverter,
    SentencePieceExtractor,
    TikTokenConverter,
    convert_slow_tokenizer,
)
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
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


def write_tokenizer(tokenizer: PretrainedTokenizerBase, config: PretrainedConfig, folder: Path) -> None:
    """Write the tokenizer's files. If it cannot be converted, raise before anything is written."""
    hf_class = _READ_AS_THEY_ARE.get(type(tokenizer))
    if hf_class:
        write_source_files(tokenizer, folder)
        tokenizer.save_resources(str(folder))
    else:
        hf_class = "PreTrainedTokenizerFast"
        backend = _checked_backend(tokenizer)
        write_source_files(tokenizer, folder)
        backend.save(str(folder / "tokenizer.json"))
    settings = {name: value for name, value in own_settings(tokenizer).items() if name not in _OUTDATED}
    with without_borrowed_token(tokenizer):
        settings |= tokenizer.special_tokens_map
    settings.update(
        tokenizer_class=hf_class,
        padding_side=tokenizer.padding_side,
        model_max_length=min(tokenizer.model_max_length, longest_input(config)),
        model_input_names=text_inputs(config),
    )
    write_json(folder / "tokenizer_config.json", settings)


def _checked_backend(tokenizer: PretrainedTokenizerBase) -> Tokenizer:
    """Return the tokenizer's form in `tokenizers`, after checking that it gives the same ids."""
    backend = _backend(tokenizer)
    set_limits(backend, (None, None))
    probes = [[PROBE]]
    if hasattr(tokenizer, "basic_tokenizer"):
        # The classes that work like BERT's differ in how they join a pair.
        probes.append([PROBE, PROBE])
    for texts in probes:
        if backend.encode(*texts).ids != tokenizer.encode(*texts)["input_ids"]:
            raise ASPError(f"The {type(tokenizer).__name__} cannot be exported: its copy gives other ids.")
    set_limits(backend, own_limits(tokenizer))
    return backend


def _backend(tokenizer: PretrainedTokenizerBase) -> Tokenizer:
    if tokenizer.is_fast:
        return tokenizer.backend_tokenizer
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


def _from_wordpiece(tokenizer: PretrainedTokenizerBase) -> Tokenizer:
    """Convert any of the many classes that work like BERT's."""
    backend = BertConverter(tokenizer).converted()
    start = tokenizer.cls_token_id
    end = tokenizer.sep_token_id
    # MPNet's puts two separators between the texts of a pair.
    if tokenizer.build_inputs_with_special_tokens([start], [start]).count(end) > 2:
        backend.post_processor = processors.RobertaProcessing(
            (tokenizer.sep_token, end), (tokenizer.cls_token, start), False, False
        )
    backend.add_tokens(
        [token for token in _added_tokens(tokenizer) if token not in tokenizer.all_special_tokens]
    )
    backend.add_special_tokens(tokenizer.all_special_tokens)
    return backend


def _from_sentencepiece(tokenizer: LlamaTokenizer) -> Tokenizer:
    """Convert Llama 2's. PaddleNLP's converter clashes with protobuf, and adds a space but no start token."""
    pieces = tokenizer.sp_model
    scores = [(pieces.id_to_piece(index), pieces.get_score(index)) for index in range(len(pieces))]
    vocabulary, merges = SentencePieceExtractor(tokenizer.vocab_file).extract(scores)
    unknown = pieces.id_to_piece(pieces.unk_id())
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.add_tokens([AddedToken(token, normalized=False) for token in _added_tokens(tokenizer)])
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in tokenizer.all_special_tokens])
    prefix = []
    if tokenizer.tokenize("a")[0].startswith("▁"):
        prefix.append(normalizers.Prepend("▁"))
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", len(prefix), 0)])
    backend.post_processor = _start_and_end(tokenizer)
    return backend


def _from_tiktoken(tokenizer: Llama3Tokenizer) -> Tokenizer:
    """Convert Llama 3's. PaddleNLP's converter wants a file, which this class does not keep."""
    with tempfile.NamedTemporaryFile() as file:
        for token, rank in tokenizer.mergeable_ranks.items():
            file.write(b"%s %d\n" % (b64encode(token), rank))
        file.flush()
        converter = TikTokenConverter(file.name, additional_special_tokens=list(tokenizer.special_tokens))
        backend = converter.converted()
    backend.normalizer = normalizers.NFC()
    backend.post_processor = _start_and_end(tokenizer)
    return backend


def _added_tokens(tokenizer: PretrainedTokenizerBase) -> list[str]:
    """Return the tokens that were added to the vocabulary, in the order of their ids."""
    return sorted(tokenizer.get_added_vocab(), key=tokenizer.convert_tokens_to_ids)


def _start_and_end(tokenizer: LlamaTokenizer | Llama3Tokenizer) -> processors.TemplateProcessing:
    """Return the step that adds the start and end tokens that `tokenizer` adds."""
    start = [tokenizer.bos_token] if tokenizer.add_bos_token else []
    end = [tokenizer.eos_token] if tokenizer.add_eos_token else []
    return processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", "$B", *end],
        special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in {*start, *end}],
    )
