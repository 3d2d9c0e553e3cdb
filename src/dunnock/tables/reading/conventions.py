"""How a table is written, where its cells are ambiguous. Training saves this with the model."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dunnock.tables.matching import Names, as_names


class Edition(enum.IntEnum):
    """The rules by which a table becomes features. A model or a checkpoint keeps its own."""

    FIRST = 1  # Release 0.1.0.
    SECOND = 2  # Release 0.2.0.
    CURRENT = 3


@dataclass(frozen=True)
class Notation:
    """How one column writes its numbers or its dates. `None` is for what nothing showed."""

    decimal: str | None = None
    thousands: bool = False  # Whether the other mark is known to stand between thousands.
    day_first: bool | None = None
    unit: str = ""
    zoned: bool | None = None  # Whether its times name their time zone.


@dataclass(frozen=True)
class Options:
    """What the caller says about one table."""

    decimal: str | None = None
    encoding: str = "utf-8"
    missing: list[str] | None = None
    header: bool | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, missing: Names | None, **others: Any) -> Options:
        return cls(missing=None if missing is None else as_names(missing), **others)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"The decimal mark is '.' or ',', not {self.decimal!r}.")


@dataclass(frozen=True)
class Conventions:
    """What training was told about its table, and what it found out."""

    options: Options = Options()
    # The names that a table with no header may have: all the columns, or those but the targets.
    layouts: list[list[str]] = field(default_factory=list)
    notations: dict[str, Notation] = field(default_factory=dict)
    edition: int = Edition.CURRENT

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Conventions:
        notations = {name: Notation(**each) for name, each in saved["notations"].items()}
        edition = saved.get("edition", Edition.SECOND)
        return cls(Options(**saved["options"]), saved["layouts"], notations, edition)

    def completed(self, given: Options) -> Options:
        """`given`, with training's options for what it leaves open.

        The decimal mark is left to the `notations`, which give way to a file that shows another.
        """
        return dataclasses.replace(
            given,
            missing=self.options.missing if given.missing is None else given.missing,
            header=self.options.header if given.header is None else given.header,
        )
