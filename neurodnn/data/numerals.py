"""Numbers as spreadsheets and people write them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Iterable

_CLEANED = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "})
_SPELLINGS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {mark: str.maketrans(mark, ".", f"{other}' ") for mark, other in (".,", ",.")}


def number(cell: str, mark: str) -> float | None:
    """The cell's finite value with `mark` as the decimal mark, if it has one."""
    cell = cell.translate(_CLEANED)
    value = float(cell.translate(_PLAIN[mark])) if _SPELLINGS[mark].fullmatch(cell) else math.inf
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in ".,")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark shown by the first cell that can be read in only one way."""
    for cell in cells:
        if len(marks := [mark for mark in ".," if number(cell, mark) is not None]) == 1:
            return marks[0]
    return None
