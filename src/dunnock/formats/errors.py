"""Saying which file is at fault, and where in it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dunnock.graph.types import LayoutError
from dunnock.system.files import PathLike


class FileFormatError(ValueError):
    """A file that is damaged, or that isn't what it was opened as."""


@contextlib.contextmanager
def reading(
    path: PathLike, kind: str, *, damage: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Name the file in whatever is found wrong with it.

    `damage` lists the errors, other than `ValueError`, that mean the file is malformed.
    """
    with open(path, "rb"):  # For Python's own errors about a missing file or a folder.
        pass
    try:
        yield
    except FileFormatError:
        raise
    except ValueError as error:
        raise FileFormatError(f"Can't use {path} as {kind}. {error}") from None
    except damage as error:
        raise FileFormatError(f"Can't use {path} as {kind}. It is damaged: {error!r}.") from None


@contextlib.contextmanager
def inside(part: str) -> Iterator[None]:
    """Name a node or layer in whatever is found wrong with it."""
    try:
        yield
    except LayoutError:  # The tracer catches these, and traces again with shared sequence lengths.
        raise
    except ValueError as error:
        raise ValueError(f"{part}: {error}") from None
