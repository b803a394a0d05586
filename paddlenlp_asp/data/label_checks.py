"""What a column of labels holds: its kind of problem, and its classes. No slip becomes a class."""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from ..errors import ASPError, first_few, tell_once
from ..tasks.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelKey, LabelledRow, label_key

# What spreadsheets, databases, R and pandas write for a missing value.
_MISSING = re.compile(r"-|\?|\\N|NA|(?i:#?n/a( n/a)?|#na|<na>|-?nan|null|#[a-z/0]+[!?])")
# What they write in place of a number.
_NO_NUMBER = re.compile(r"na|none|-?inf(inity)?|#.+")
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|合计|总计):?")
_RANGE = re.compile(r"[<>≤≥]=?\s?\d+|\d+\+")
_LIST = re.compile(r"(?s)\[(.*[,'\"].*|[\d\s]*)\]|\d+( \d+)+|\{.*\}|\(.*,.*\)")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
# `01` and `1` are two codes, as are `1.1` and `1.10`.
_CODE = re.compile(r"0\d|\d+\.0*[1-9]")
# Integers with more values than this, most of which occur once, are counts or scores.
_MOST_SPARSE_CLASSES = 20
_IS_SCORE = f", which is a score and not a class. Correct it, or give --problem_type {REGRESSION}."
_IS_LIST = f", which is a list. Correct it, or give --problem_type {MULTI_LABEL}."
_IS_SCORE_OR_LIST = f", which is a score or a list. Give --problem_type {REGRESSION} or {MULTI_LABEL}."
_IS_NO_NUMBER = " among labels that are numbers. Correct it, or give every class a name."


def find_problem_type(rows: list[LabelledRow], heading: str) -> str:
    """Return the kind of these labels. A few odd ones among classes are mistakes, and not another kind."""
    if heading == "score" and any(_DECIMAL_COMMA.fullmatch(row.label) for row in rows):
        return REGRESSION
    faults = _faults(rows)
    counts = Counter(faults.get(label_key(row.label)) for row in rows)
    enough = max(2, len(rows) / 50)
    if counts[_IS_LIST] >= enough:
        return MULTI_LABEL
    return REGRESSION if counts[_IS_SCORE] >= enough else SINGLE_LABEL


def check_none_missing(rows: list[LabelledRow], may_be_empty: bool) -> None:
    """Raise for the first row that has no label."""
    for texts, label, place in rows:
        if not (label or may_be_empty):
            raise ASPError(f"{place} has no label, only {texts[0][:30]!r}.")
        if _MISSING.fullmatch(label):
            raise ASPError(
                f"{place} has no label. It has {label!r}: if that is a class, give it another name."
            )


def check_scores(rows: list[LabelledRow]) -> None:
    """Raise for the first row whose score belongs to no text."""
    for texts, _, place in rows:
        if not any(texts) or _TOTAL.fullmatch(texts[0]):
            raise ASPError(f"{place} has a score but no text, as a row of totals does. Remove it.")


def check_classes(rows: list[LabelledRow]) -> None:
    """Raise for the first label that is no class."""
    faults = _faults(rows)
    counts = Counter(row.label for row in rows)
    keys_with_text = {label_key(row.label) for row in rows if any(row.texts)}
    for texts, label, place in rows:
        key = label_key(label)
        shown = repr(label[:80])
        if key not in keys_with_text:
            raise ASPError(f"{place} has no text, nor has any with the label {shown}.")
        if counts[label] == 1 and isinstance(key, Decimal) and _TOTAL.fullmatch(texts[0]):
            raise ASPError(f"{place} is a row of totals, and {shown} is no class. Remove it.")
        if key in faults:
            raise ASPError(f"{place} has the label {shown}{faults[key]}")
        usual = label.rstrip(".。").lstrip("0") or "0"
        if counts[usual] > 5 * counts[label]:
            raise ASPError(f"{place} has the label {shown}, and many have {usual!r}. Correct or rename it.")


def class_names(labels: Iterable[str], source: str) -> list[str]:
    """Return each class as it is first spelled. Numbers sort by value, so that 0 and 1 keep their ids."""
    names: dict[LabelKey, str] = {}
    for label in dict.fromkeys(labels):
        key = label if _CODE.match(label) else label_key(label)
        if names.setdefault(key, label) != label:
            tell_once(f"In {source}, the label {label!r} counts as {names[key]!r}.")
    if len(names) < 2:
        raise ASPError(f"{source} has only the label {first_few(names.values())!r}; training needs two.")
    return sorted(names.values(), key=lambda name: (isinstance(label_key(name), str), label_key(name)))


def _faults(rows: list[LabelledRow]) -> dict[LabelKey, str]:
    """Return the end of a message for each label that is no class."""
    counts = Counter(label_key(row.label) for row in rows)
    numbers = {key: count for key, count in counts.items() if isinstance(key, Decimal)}
    # Classes with few examples each are numbered without gaps.
    are_ids = len(numbers) < len(rows) and all(0 <= number <= len(numbers) for number in numbers)
    if len(numbers) > max(_MOST_SPARSE_CLASSES, len(rows) / 2) and not are_ids:
        return dict.fromkeys(counts, _IS_SCORE)

    faults: dict[LabelKey, str] = {number: _IS_SCORE for number in numbers if not float(number).is_integer()}
    words = [key for key in counts if isinstance(key, str) and not _RANGE.fullmatch(key)]
    lists = _lists_among(words, counts)
    # Among numbers, a word is a slip if it is rarer than this.
    fewest = 0.0
    if len(numbers) > 1 and 2 * sum(numbers.values()) > len(rows):
        fewest = max(2, min(numbers.values()) / 2)
    for word in words:
        if word in lists:
            faults[word] = _IS_LIST
        elif _DECIMAL_COMMA.fullmatch(word):
            faults[word] = _IS_SCORE_OR_LIST
        elif counts[word] < fewest or (len(numbers) > 1 and _NO_NUMBER.fullmatch(word)):
            faults[word] = _IS_NO_NUMBER
    return faults


def _lists_among(words: list[str], counts: Counter[LabelKey]) -> set[str]:
    """Return the labels that have a list's form, that join other labels, or that share a part with one."""
    # In a phrase or a number, a space or a digit follows the comma.
    parts = {word: set(re.split(r"[,;|、](?=[^\s\d])", word)) for word in words}
    uses = Counter(part for word in words for part in parts[word])
    lists = set(filter(_LIST.fullmatch, words))
    for word in words:
        items = re.split(r"[,;|、]", word)
        joins_labels = len(items) > 1 and all(label_key(item) in counts for item in items)
        shares_part = len(parts[word]) > 1 and any(uses[part] > 1 for part in parts[word])
        if joins_labels or shares_part:
            lists.add(word)
    return lists
