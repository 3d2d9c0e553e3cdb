"""Dates in text, as days since 1970. A time zone is dropped, leaving the time on the clock."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from datetime import datetime

import numpy as np

from dunnock.graph.types import Array

_MOMENT = re.compile(
    r"(?P<day>.{8,20}?)"
    r"(,?[ T](?P<hour>\d\d?):(?P<minute>[0-5]\d)(:(?P<second>[0-5]\d(\.\d+)?))? ?(?P<half>[AP]M)?"
    r" ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)?)?",
    re.IGNORECASE,
)
# The year is always in full: 01/02/03 could be read in too many ways.
_CLEAR = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y %m %d", "%d.%m.%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_BY_ORDER = {True: ("%d/%m/%Y", "%d-%m-%Y"), False: ("%m/%d/%Y", "%m-%d-%Y")}
_YEAR = re.compile(r"\b\d{4}\b")
_EPOCH = datetime(1970, 1, 1)


def days_in(texts: Sequence[str]) -> dict[bool, Array]:
    """Each text's date, or NaN: if the day comes before the month (`True`), and if it doesn't."""
    day_of = functools.cache(_day)
    days = np.full((len(texts), 2), np.nan)
    for row, text in enumerate(texts):
        if moment := _MOMENT.fullmatch(text):
            (one, other), time = day_of(moment["day"]), _time(moment)
            days[row] = one + time, other + time
    return {True: days[:, 0], False: days[:, 1]}


def _day(text: str) -> tuple[float, float]:
    if not _YEAR.search(text):
        return math.nan, math.nan
    return _parsed(text, _CLEAR + _BY_ORDER[True]), _parsed(text, _CLEAR + _BY_ORDER[False])


def _parsed(text: str, formats: Sequence[str]) -> float:
    for each in formats:
        try:
            return (datetime.strptime(text, each) - _EPOCH).days
        except ValueError:
            continue
    return math.nan


def _time(moment: re.Match[str]) -> float:
    """The time as a share of the day."""
    hour, minute, second = (float(moment[part] or 0) for part in ("hour", "minute", "second"))
    if hour > (12 if moment["half"] else 24):
        return math.nan
    if moment["half"]:
        hour = hour % 12 + 12 * (moment["half"].upper() == "PM")
    return (3600 * hour + 60 * minute + second) / 86400
