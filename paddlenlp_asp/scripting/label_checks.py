"""The classes of a label column. What would become a class by accident is an error."""

import re
from collections import Counter

from ..data.delimited import Rows
from ..data.records import Table
from ..errors import ASPError
from ..tasks.labels import Key, label_key
from .problems import MULTI_LABEL, REGRESSION, SINGLE_LABEL

# What spreadsheets and pandas write in place of a number.
_NO_NUMBER = re.compile(r"na|none|-?inf(inity)?|#.+")
_RANGE = re.compile(r"[<>≤≥]=?\s?\d+|\d+\+")
_LIST = re.compile(r"\[(.*[,'\"].*|[\d\s]*)\]|\d+( \d+)+|\{.*\}|\(.*,.*\)", re.DOTALL)
TOTAL = re.compile(r"((grand |sub)?totals?|sum|合计|总计):?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
# Integers with more values than this, most of which occur once, are counts or scores.
_MOST_SPARSE_CLASSES = 20
_IS_SCORE = f", which is a score and not a class. Correct it, or give --problem_type {REGRESSION}."
_IS_LIST = f", which is a list. Correct it, or give --problem_type {MULTI_LABEL}."


def problem_of(rows: Rows) -> str:
    """Return the kind of these labels. A few odd ones among classes are mistakes, and not another kind."""
    keys = [label_key(cells[-1]) for _, cells in rows]
    problems = _problems(keys)
    kinds = Counter(map(problems.get, keys))
    enough = max(2, len(rows) / 50)
    if kinds[_IS_LIST] >= enough:
        return MULTI_LABEL
    return REGRESSION if kinds[_IS_SCORE] >= enough else SINGLE_LABEL


def check_labels(rows: Rows, table: Table) -> None:
    """Raise for the first label that is no class. In each row, the label is the last cell."""
    keys = [label_key(cells[-1]) for _, cells in rows]
    counts = Counter(keys)
    with_text = {key for key, (_, cells) in zip(keys, rows, strict=True) if any(cells[:-1])}
    problems = _problems(keys)
    for key, (line, cells) in zip(keys, rows, strict=True):
        label = repr(cells[-1][:80])
        if key not in with_text:
            raise ASPError(f"{table.where(line)} has no text, nor has any with the label {label}.")
        if counts[key] == 1 and isinstance(key, float) and TOTAL.fullmatch(cells[0]):
            raise ASPError(f"{table.where(line)} is a row of totals, and {label} is no class. Remove it.")
        if problems[key]:
            raise ASPError(f"{table.where(line)} has the label {label}{problems[key]}")


def _problems(keys: list[Key]) -> dict[Key, str | None]:
    counts = Counter(keys)
    numbers = {key: count for key, count in counts.items() if isinstance(key, float)}
    # Classes with few examples each are numbered without gaps.
    are_ids = len(numbers) < len(keys) and all(0 <= key <= len(numbers) for key in numbers)
    are_scores = len(numbers) > max(_MOST_SPARSE_CLASSES, len(keys) / 2) and not are_ids
    return {key: _problem(key, counts, numbers, are_scores) for key in counts}


def _shares_parts(label: str, counts: Counter[Key]) -> bool:
    """Return whether `a,b` has a part in common with another label, such as `a,c`. A phrase has a space."""
    parts = [set(re.split(r"[,;|、](?=[^\s\d])", str(key))) for key in (label, *(set(counts) - {label}))]
    return len(parts[0]) > 1 and any(parts[0] & other for other in parts[1:])


def _problem(key: Key, counts: Counter[Key], numbers: dict[float, int], are_scores: bool) -> str | None:
    if are_scores or (isinstance(key, float) and not key.is_integer()):
        return _IS_SCORE
    if isinstance(key, float) or _RANGE.fullmatch(key):
        return None
    parts = [label_key(part) for part in re.split(r"[,;|、]", key)]
    if _LIST.fullmatch(key) or (
        len(parts) > 1 and (all(part in counts for part in parts) or _shares_parts(key, counts))
    ):
        return _IS_LIST
    if _DECIMAL_COMMA.fullmatch(key):
        return ", which is a score or a list, and not a class. Give each class a name."
    mostly_numbers = len(numbers) > 1 and 2 * sum(numbers.values()) > counts.total()
    is_rare = mostly_numbers and (counts[key] == 1 or 2 * counts[key] < min(numbers.values()))
    if is_rare or (len(numbers) > 1 and _NO_NUMBER.fullmatch(key)):
        return " among labels that are numbers. Correct it, or give every class a name."
    return None
