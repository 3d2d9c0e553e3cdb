"""Names and labels as people type them, and the phrases of our messages."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence

Names = str | Sequence[str]


class TableWarning(UserWarning):
    """Something in a table was left out or guessed at."""


def warn(message: str) -> None:
    warnings.warn(message, TableWarning, stacklevel=2)


def tidied(text: str) -> str:
    """Without stray spaces, and with each accent in its composed form."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def label_key(label: str) -> str:
    """What is left of a label when letter case and width are set aside."""
    return unicodedata.normalize("NFKC", label).casefold()


def name_key(name: str) -> str:
    return re.sub(r"[\s_]+", "", label_key(name))


def find(sought: Sequence[str], among: Sequence[str], key: Callable[[str], str]) -> list[int]:
    """Where each text is: exactly, or else as the only one with its key. -1 if it is absent."""
    exact = {text: number for number, text in enumerate(among)}
    loose: dict[str, int] = {}
    for number, text in enumerate(among):
        loose[key(text)] = -1 if key(text) in loose else number
    return [exact[text] if text in exact else loose.get(key(text), -1) for text in sought]


def listed(texts: Sequence[str], conjunction: str = "and", *, most: int = 5) -> str:
    shown = [repr(text[:60]) for text in texts[:most]]
    shown += [f"{len(texts) - most:,} more"] if len(texts) > most else []
    return f" {conjunction} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "none"


def numbered(rows: Sequence[int], *, most: int = 5) -> str:
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:most]))}{more}"


def as_names(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, str | int | float) else list(map(str, names))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
