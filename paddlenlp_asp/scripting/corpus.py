"""A pretraining corpus: its sources, their weights, and the split into training, validation and test."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import ASPError
from .digest import digest_of, digest_of_files
from .documents import RawText, split_fractions, weighted_names
from .tokens import TokenFile, sources_at, tokenize
from .vocabulary import build_tokenizer
from .windows import Span, Windows

_CHECKED_TOKENS = 1 << 20


class Corpus:
    """`input_dir` is a file, a folder, a preprocessed data set's prefix, or `weight path weight path ...`."""

    def __init__(self, input_dir: str, encoding: str | None = None) -> None:
        self._sources: list[tuple[float | None, RawText | TokenFile]] = []
        self._token_files: list[Path] = []
        self._training_share = 1.0
        for weight, name in weighted_names(input_dir):
            found = sources_at(name, encoding)
            self._sources += [(weight and weight / len(found), source) for source in found]

    @property
    def raw_texts(self) -> list[RawText]:
        return [source for _, source in self._sources if isinstance(source, RawText)]

    def build_tokenizer(self, vocab_size: int, folder: Path) -> Any:
        if len(self.raw_texts) < len(self._sources):
            raise ASPError("The corpus mixes text and token ids: name the tokenizer that made the ids.")
        return build_tokenizer(self.raw_texts, vocab_size, folder)

    def split(
        self, shares: str, length: int, tokenizer: Any, vocab_size: int, cache: Path
    ) -> tuple[Windows, Windows, Windows]:
        """Cut each source into training, validation and test windows of `length` tokens, in that order."""
        if length < 1:
            raise ASPError(f"max_seq_length must be at least 1, not {length}.")
        fractions = split_fractions(shares)
        cuts = []
        for _, source in self._sources:
            tokens = tokenize(source, tokenizer, cache) if isinstance(source, RawText) else source
            name = source.name if isinstance(source, RawText) else str(source.path)
            _check_ids(tokens, name, vocab_size)
            cuts.append((tokens, _counts(tokens.length, length, fractions, name)))
        weights = [weight for weight, _ in self._sources]
        self._token_files = [tokens.path for tokens, _ in cuts]
        self._training_share = fractions[0]
        train, validation, test = (Windows(_spans(cuts, weights, split), length) for split in range(3))
        return train, validation, test

    def digest(self) -> str:
        """Return a value that changes when the training tokens or their weights do. Call it after `split`."""
        weights = [weight for weight, _ in self._sources]
        return digest_of([digest_of_files(self._token_files), weights, self._training_share])


def _check_ids(tokens: TokenFile, name: str, vocab_size: int) -> None:
    if not tokens.length:
        raise ASPError(f"The corpus is empty: {name} has no text.")
    for ids in tokens.chunks(_CHECKED_TOKENS):
        low, high = ids.min(), ids.max()
        if low < 0 or high >= vocab_size:
            raise ASPError(f"{name} has token ids {low} to {high}, but vocab_size is {vocab_size}.")


def _counts(tokens: int, length: int, fractions: list[float], name: str) -> list[int]:
    """Return the number of windows in each split. A split with any fraction gets at least one."""
    windows = (tokens - 1) // length
    counts = [max(round(windows * fraction), 1) if fraction else 0 for fraction in fractions]
    counts[fractions.index(max(fractions))] -= sum(counts) - windows
    if any(count < 1 for count, fraction in zip(counts, fractions, strict=True) if fraction):
        raise ASPError(
            f"{name} is too small for its split: {tokens} tokens make {windows} windows of {length}. "
            "Add text, or lower max_seq_length."
        )
    return counts


def _spans(
    cuts: Sequence[tuple[TokenFile, list[int]]], weights: list[float | None], split: int
) -> list[Span]:
    # Weights mix the training data. Evaluation reads each window once.
    per_weight = sum(counts[split] for _, counts in cuts) / sum(weight or 1 for weight in weights)
    spans = []
    for (tokens, counts), weight in zip(cuts, weights, strict=True):
        if count := counts[split]:
            drawn = max(round(weight * per_weight), 1) if weight and not split else count
            spans.append(Span(tokens, sum(counts[:split]), count, drawn))
    return spans
