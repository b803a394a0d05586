"""A sentencepiece tokenizer built from a corpus."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import sentencepiece
from paddlenlp.transformers import LlamaTokenizer

from ..data.text import Text
from ..errors import ASPError

# Training holds its sample in memory.
_SAMPLE_CHARACTERS = 8_000_000
_SENTENCE_CHARACTERS = 1000
# One token for each byte and three special ones come before any that is learned.
_SMALLEST_VOCABULARY = 300


def build_tokenizer(texts: Sequence[Text], vocab_size: int, folder: Path) -> LlamaTokenizer:
    """Learn a lossless BPE vocabulary of at most `vocab_size`, and save it in `folder`."""
    if vocab_size < _SMALLEST_VOCABULARY:
        raise ASPError(f"vocab_size must be at least {_SMALLEST_VOCABULARY} to build a tokenizer.")
    sentences = [line for text in texts for line in _sample(text, _SAMPLE_CHARACTERS // len(texts))]
    if not sentences:
        raise ASPError(f"The corpus is empty: {texts[0].name} has no text.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError as error:
        if "required_chars" not in str(error):
            raise
        raise ASPError(f"vocab_size {vocab_size} is too small for the corpus's characters.") from None
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "sentencepiece.bpe.model")
        path.write_bytes(model.getvalue())
        LlamaTokenizer(str(path), pad_token="</s>").save_pretrained(str(folder))
    return LlamaTokenizer.from_pretrained(str(folder))


def _sample(text: Text, budget: int) -> Iterator[str]:
    """Yield lines from the start of each file, with an equal amount of `budget` from each."""
    # Of very many files, so few are read that each can give a whole sentence.
    step = max(len(text.files) * _SENTENCE_CHARACTERS // budget, 1)
    singles = [Text(file, text.encoding) for file in text.files[::step]] or [text]
    for single in singles:
        left = budget // len(singles)
        for chunk in single.chunks():
            for line in filter(str.strip, chunk.text[:left].splitlines()):
                for start in range(0, len(line), _SENTENCE_CHARACTERS):
                    yield line[start : start + _SENTENCE_CHARACTERS]
            left -= len(chunk.text)
            if left <= 0:
                break
