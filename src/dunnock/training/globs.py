"""Choosing weights or layers by name or glob."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence


def matching(pattern: str, names: Sequence[str], what: str = "trainable weight") -> list[str]:
    found = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
    if not found:
        raise ValueError(f"{pattern!r} matches no {what}. They are {list(names)}.")
    return found
