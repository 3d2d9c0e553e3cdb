"""What a model of a table takes along into a format that has no columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

KEY = "table"  # In a model's metadata.


def require_exportable(metadata: Mapping[str, Any]) -> None:
    """An origin is taken off outside the graph, so an export would be wrong by that much.

    Models by the rules of 0.2.0 have many more origins, which their users subtract.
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
    """The record of the columns holds training's labels and medians, which no graph reads."""
    is_table = isinstance(metadata.get(KEY), dict) and "targets" in metadata[KEY]
    return {key: value for key, value in metadata.items() if not (is_table and key == KEY)}
