"""The warning about a table, and the phrases that messages are made of."""

from __future__ import annotations

import warnings
from collections.abc import Sequence


class TableWarning(UserWarning):
    """Something in a table was left out or guessed at."""


def warn(message: str) -> None:
    warnings.warn(message, TableWarning, stacklevel=2)


def listed(texts: Sequence[str], conjunction: str = "and", *, most: int = 5) -> str:
    shown = [repr(text[:60]) for text in texts[:most]]
    shown += [f"{len(texts) - most:,} more"] if len(texts) > most else []
    return f" {conjunction} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "none"


def numbered(rows: Sequence[int], *, most: int = 5) -> str:
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    noun = "rows" if len(rows) > 1 else "row"
    return f"{noun} {', '.join(map(str, rows[:most]))}{more}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
