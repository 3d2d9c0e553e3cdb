"""Exporting a model of a table, whose column metadata only our own format can hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

KEY = "table"  # In a model's metadata.


def require_exportable(metadata: Mapping[str, Any]) -> None:
    """Refuse a model with a column whose `origin`, an offset, is subtracted outside the graph.

    An export would be wrong by that offset. Models of the earlier editions still export: they have
    origins on many more columns, which their users subtract themselves.
    """
    table = metadata.get(KEY)
    if isinstance(table, dict) and table.get("reading", {}).get("edition", 0) >= 3:
        for column in (*table["inputs"], *table["targets"]):
            if column.get("origin"):
                raise ValueError(
                    f"Column {column['name']!r} varies too little around {column['origin']:.9g} "
                    "for float32, which an exported model works in. Subtract a constant from it, "
                    "and train again."
                )


def without_columns(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata without the columns' record, which holds labels and medians of the data."""
    is_table = isinstance(metadata.get(KEY), dict) and "targets" in metadata[KEY]
    return {key: value for key, value in metadata.items() if not (is_table and key == KEY)}
