"""Numbers in text, with a decimal point or a decimal comma."""

from __future__ import annotations

import functools
import math
import re
from decimal import Decimal

import numpy as np

from dunnock.graph.types import Array

OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_CURRENCY = "[$€£¥₹]"
_AMOUNT = re.compile(
    rf"(?P<sign>[+-]?)(?P<before>{_CURRENCY}?) ?(?P<late_sign>-?)"
    r"(?P<digits>\d{1,3}([ '\u2019]\d{3})+([.,]\d+)?|\d+([.,]\d{3}|,\d\d)*([.,]\d*)?|[.,]\d+)"
    # A capital with no space before it makes a code, such as the seat 12A.
    rf"(?P<after> ?(%|{_CURRENCY})| ?[a-z°µ][^\d\s]{{0,7}}| [^\W\d][^\d\s]{{0,7}})?"
)


def amount_and_unit(text: str) -> tuple[str, str] | None:
    """A number as a spreadsheet shows it, in two parts: "($1 234,5)" gives ("-1234,5", "$")."""
    text = " ".join(text.replace("\u2212", "-").split())
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    if not (found := _AMOUNT.fullmatch(text)):
        return None
    amount = found["sign"] + found["late_sign"] + re.sub(r"[^\d.,]", "", found["digits"])
    return amount, found["before"] + (found["after"] or "").strip()


def values_in(text: Array, mark: str) -> Array:
    """Each cell's value in float64 if `mark` is the decimal mark, or NaN if it has none."""
    values, other = np.full(len(text), np.nan), OTHER_MARK[mark]
    last_other = np.strings.rfind(text, other)
    # Python would read 1_2 as 12.
    plain = (last_other < 0) & (text != "") & (np.strings.find(text, "_") < 0)
    values[plain] = _floats(text[plain] if mark == "." else _with_point(text[plain], mark))
    if (last_other >= 0).any():
        first_mark = np.strings.find(text, mark)
        end = np.where(first_mark < 0, np.strings.str_len(text), first_mark)
        rows = np.flatnonzero((last_other > 0) & (last_other == end - 4))
        rows = rows[[bool(_GROUPED[mark].fullmatch(cell)) for cell in text[rows].tolist()]]
        values[rows] = _floats(_with_point(np.strings.replace(text[rows], other, ""), mark))
    return values


def exact_value(text: str, mark: str = ".") -> Decimal | None:
    """The number that a label spells, to every digit. `mark` settles one like 1,234."""
    for each in (mark, OTHER_MARK[mark]):
        plain = text.replace(OTHER_MARK[each], "") if _GROUPED[each].fullmatch(text) else text
        if OTHER_MARK[each] not in plain and _PLAIN.fullmatch(plain := plain.replace(each, ".")):
            return Decimal(plain)
    return None


def _with_point(text: Array, mark: str) -> Array:
    return np.strings.replace(text, mark, ".")


def _floats(text: Array) -> Array:
    try:
        return text.astype(float)
    except ValueError:
        return np.fromiter(map(_float, text), float, len(text))


@functools.lru_cache(maxsize=1024)
def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
