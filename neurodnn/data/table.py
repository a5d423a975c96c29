"""CSV files: a sample a row, with an optional header and an optional column of labels."""

import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurodnn.data.items import LABEL_NAMES
from neurodnn.data.numerals import decimal_mark, is_number, number
from neurodnn.data.split import Data, array_split
from neurodnn.data.tree import reading
from neurodnn.errors import NeuroDNNError

MAX_BYTES = 1 << 30
_DELIMITERS = "\t;|, "
_SURVEYED_ROWS = 50
# Less than the longest cell that the csv module takes, since a wrong delimiter makes one cell of a line.
_SURVEYED_TEXT = 100_000
_ROW_NUMBERS = ("id", "index", "unnamed: 0")
_CELL_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|##+")
_MISSING = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        """A spreadsheet's #DIV/0! or ### is a damaged value, not a comment."""
        return self.cells[0].startswith("#") and not (len(self.cells) > 1 and _CELL_ERROR.fullmatch(self.cells[0]))


class _Fault(Exception):
    """What is wrong with the table, worded to follow the file's name."""


def read_csv(path: Path) -> Data:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _Fault(f"is larger than {MAX_BYTES >> 30} GiB. Save it as an .npy or .npz file.")
        with reading(path):
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
            raise _Fault('is not UTF-8 text. Save it as "CSV UTF-8".')
        delimiter = next((mark for mark in _DELIMITERS if _cuts(text[:_SURVEYED_TEXT], mark)), ",")
        return _data(*_table(list(_rows(text, delimiter))), delimiter)
    except _Fault as fault:
        raise NeuroDNNError(f"{path} {fault}") from None
    except csv.Error as error:
        raise NeuroDNNError(f"{path} is not a CSV table: {error}. Check its quotation marks.") from error


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that hold anything, without the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [sys.intern(cell.strip()) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if delimiter == " " and cells[:1] == ["#"]:
            cells[:2] = [" ".join(cells[:2])]  # NumPy's header
        if cells:
            yield _Row(reader.line_num, cells)


def _cuts(text: str, delimiter: str) -> bool:
    """Whether the delimiter cuts a number out of most of the first rows."""
    rows = [row.cells for row in islice(_rows(text, delimiter), _SURVEYED_ROWS) if not row.is_comment]
    numbered = [cells for cells in rows if any(character.isdigit() for character in "".join(cells))]
    return 2 * sum(len(cells) > 1 and any(map(is_number, cells)) for cells in numbered) >= max(1, len(numbered))


def _table(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The header, which is blank if there is none, and the rows of samples. Titles and comments are dropped."""
    samples = [row for row in rows if not row.is_comment and any(map(is_number, row.cells))]
    if not samples:
        raise _Fault("holds no rows of numbers. Give one sample a row.")
    width = Counter(len(row.cells) for row in samples).most_common(1)[0][0]
    first = next(row for row in samples if len(row.cells) == width)
    above = [row for row in rows if row.line < first.line]
    # A short row that starts with a number is a damaged sample, not a title.
    damaged = [row for row in above if row in samples and is_number(row.cells[0]) and len(row.cells) > 1]
    body = damaged + [row for row in rows if row.line >= first.line and not row.is_comment]
    if len(body) > 1 and _is_header(body[0].cells, body[1].cells):
        above.append(body.pop(0))
    headers = [row.cells for row in above if row not in damaged and len(row.cells) >= width]
    body = [row for row in body if row.cells not in headers]
    header = max(
        reversed(headers), key=lambda cells: any(c.lower() in LABEL_NAMES for c in cells), default=[""] * width
    )
    for line, cells in body:
        if len(cells) != len(header):
            raise _Fault(f"fills {len(cells)} of {len(header)} columns on line {line}. Mend or remove that line.")
    return [name.lstrip("# ") for name in header], body


def _is_header(cells: list[str], below: list[str]) -> bool:
    """Columns may be headed by numbers: pandas counts them, and spectra name them by wavelength."""
    numbers = [cell for cell in cells if is_number(cell)]
    counted = len(numbers) > 2 and numbers == [str(count) for count in range(len(numbers))]
    pairs = zip(cells, below, strict=False)
    # A lone "y" above text is a class, such as yes.
    return counted or any(cell.lower() in LABEL_NAMES and (len(cell) > 1 or is_number(under)) for cell, under in pairs)


def _data(header: list[str], rows: list[_Row], delimiter: str) -> Data:
    columns = list(zip(*(row.cells for row in rows), strict=True))
    names = [name.lower() for name in header]
    kept = [i for i, column in enumerate(columns) if (any(column) or names[i]) and names[i] not in _ROW_NUMBERS]
    if any(names) and kept and not names[kept[0]]:
        del kept[0]  # pandas and R write their row numbers under no name
    # Beside "x", "y" is a coordinate.
    wanted = [name for name in LABEL_NAMES if name != "y" or "x" not in names or len(kept) == 2]
    labelled = [i for i in kept if names[i] in wanted and (names[i] != "y" or not set(names) & set(wanted) - {"y"})]
    labelled = labelled or [i for i in kept if not any(map(is_number, columns[i]))]
    if len(labelled) > 1 or len(labelled) == len(kept):
        listed = ", ".join(header[i] or f"column {i + 1}" for i in labelled) or "nothing"
        raise _Fault(f"needs columns of numbers and at most one of labels, but {listed} could be labels. Keep one.")
    named = [i for i in labelled if not any(map(is_number, columns[i]))]
    numeric = [i for i in kept if i not in named]
    values = dict(zip(numeric, _numbers(header, rows, numeric, delimiter).T, strict=True))
    x = np.stack([values[i] for i in kept if i not in labelled], 1)
    y = values.get(labelled[0]) if labelled else None
    if y is not None and (y == y.round()).all() and np.abs(y).max() < 2**31:
        y = y.astype(np.int64)
    split = array_split(x, *_classes(rows, named[0])) if named else array_split(x, y)
    inputs = tuple(names[i] for i in kept if i not in labelled)
    return Data(replace(split, columns=inputs) if all(inputs) and len(set(inputs)) == len(inputs) else split)


def _numbers(header: list[str], rows: list[_Row], columns: list[int], delimiter: str) -> NDArray[Any]:
    cells = dict.fromkeys(row.cells[i] for row in rows for i in columns)

    def fault(cell: str, cause: str) -> _Fault:
        line, column = next((row.line, i) for row in rows for i in columns if row.cells[i] == cell)
        return _Fault(f"has {cell!r} on line {line}, in column {header[column] or column + 1}, {cause}")

    mark = decimal_mark(cells)
    if mark is None:
        # Semicolons come from places where a point may group thousands.
        for cell in cells:
            if is_number(cell) and ("," in cell or ("." in cell and delimiter == ";")):
                raise fault(cell, "which could be a fraction or thousands. Save it with commas and decimal points.")
    values = {cell: number(cell, mark or ".") for cell in cells}
    for cell, value in values.items():
        if value is None and is_number(cell):
            raise fault(cell, f"but other numbers have {mark!r} as their decimal mark. Use one mark throughout.")
        if value is None:
            raise fault(cell, "which is not a finite number. Write a plain number, or remove the line or column.")
    return np.array([[values[row.cells[i]] for i in columns] for row in rows], np.float64)


def _classes(rows: list[_Row], column: int) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Labels and their names, numbered in alphabetical order."""
    spellings: dict[str, str] = {}
    names = [unicodedata.normalize("NFKC", row.cells[column]) for row in rows]
    for (line, _), name in zip(rows, names, strict=True):
        if name.lower() in _MISSING or _CELL_ERROR.fullmatch(name):
            raise _Fault(f"has no label on line {line}. Fill it in, or remove the line.")
        if (earlier := spellings.setdefault(" ".join(name.casefold().rstrip(".").split()), name)) != name:
            raise _Fault(f"has the label {name!r} on line {line}, and {earlier!r} before it. Spell each class one way.")
    classes, labels = np.unique(names, return_inverse=True)
    return labels, tuple(classes.tolist())
