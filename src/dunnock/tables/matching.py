"""Matching the names of columns, and labels, as people type them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence

Names = str | Sequence[str]


def as_names(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, str | int | float) else list(map(str, names))


def tidied(text: str) -> str:
    """Without stray spaces, and with each accent in its composed form."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def label_key(label: str) -> str:
    """What is left of a label when letter case and width are set aside."""
    return unicodedata.normalize("NFKC", label).casefold()


def spelling_key(label: str) -> str:
    """What two spellings of one label have in common. One may also end in a period."""
    return label_key(label).rstrip(".") or label


def words_in(name: str) -> str:
    """The words of a column's name, in lower case: "PatientID" gives "patient id"."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def name_key(name: str) -> str:
    return re.sub(r"[\s_]+", "", label_key(name))


def find(sought: Sequence[str], among: Sequence[str], key: Callable[[str], str]) -> list[int]:
    """Where each text is: exactly, or else as the only one with its key. -1 if it is absent."""
    exact = {text: number for number, text in enumerate(among)}
    loose: dict[str, int] = {}
    for number, text in enumerate(among):
        loose[key(text)] = -1 if key(text) in loose else number
    return [exact[text] if text in exact else loose.get(key(text), -1) for text in sought]
