"""Dates in text, as days since 1970."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from dunnock.graph.types import Array

_DATE_TIME = re.compile(
    r"(?P<day>.{6,20}?)"
    r"(,?[ T](?P<hour>\d\d?):(?P<minute>[0-5]\d)(:(?P<second>[0-5]\d(\.\d+)?))? ?(?P<half>[AP]M)?"
    r" ?(?P<zone>Z|UTC|GMT|(UTC|GMT)?(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?",
    re.IGNORECASE,
)
_CLEAR = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y %m %d", "%d.%m.%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_YEAR_FIRST = ("%y/%m/%d", "%y-%m-%d", "%y.%m.%d")
_FULL_YEAR = re.compile(r"\b\d{4}\b")
# With points the day and the month need two digits each, or 1.2.10 would be a date.
_SHORT_YEAR = re.compile(r"(\d\d?[/ -]\w{1,9}[/ -]|\d\d\.\d\d\.|\w{3,9} \d\d?, )(\d\d)")
_EITHER_CENTURY = range(40, 69)
_EPOCH = datetime(1970, 1, 1)


class ParsedDates(NamedTuple):
    """For each text, in days. NaN is for what it doesn't say, or can't mean."""

    day_first: Array  # The time on the clock, if the day comes before the month.
    month_first: Array
    year_first: Array  # The third way to read 01/02/03.
    offset: Array  # Of its time zone from UTC.
    century_unclear: Array  # 1 or 0.


def parse_dates(texts: Sequence[str], *, short_years: bool = True) -> ParsedDates:
    day_of = functools.cache(_day)
    found = np.full((len(texts), len(ParsedDates._fields)), np.nan)
    for row, text in enumerate(texts):
        if parts := _DATE_TIME.fullmatch(text):
            (*days, unclear), time = day_of(parts["day"], short_years), _time(parts)
            found[row] = *(day + time for day in days), _offset(parts), unclear
    return ParsedDates(*found.T)


def _day(text: str, short_years: bool) -> tuple[float, float, float, bool]:
    year_first, unclear = math.nan, False
    if short_years and (short := _SHORT_YEAR.fullmatch(text)):
        year, year_first = int(short[2]), _parsed(text, _YEAR_FIRST)
        unclear = year in _EITHER_CENTURY
        text = f"{short[1]}{year + (2000 if year < _EITHER_CENTURY.stop else 1900)}"
    if not _FULL_YEAR.search(text):
        return math.nan, math.nan, math.nan, False
    day_first, month_first = (_parsed(text, _CLEAR + each) for each in (_DAY_FIRST, _MONTH_FIRST))
    return day_first, month_first, year_first, unclear


def _parsed(text: str, formats: Sequence[str]) -> float:
    for each in formats:
        try:
            return (datetime.strptime(text, each) - _EPOCH).days
        except ValueError:
            continue
    return math.nan


def _time(parts: re.Match[str]) -> float:
    """The time as a share of the day."""
    hour, minute, second = (float(parts[part] or 0) for part in ("hour", "minute", "second"))
    if hour > (12 if parts["half"] else 24):
        return math.nan
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    return (3600 * hour + 60 * minute + second) / 86400


def _offset(parts: re.Match[str]) -> float:
    if not parts["zone"]:
        return math.nan
    minutes = 60 * int(parts["hours"] or 0) + int(parts["minutes"] or 0)
    return (-minutes if parts["sign"] == "-" else minutes) / 1440
