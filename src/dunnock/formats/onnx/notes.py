"""What our exports say beside the graph, so that they come back as the models that they were."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from dunnock.graph.types import require


@dataclass
class Notes:
    named_inputs: bool = False
    outputs: Any = 0  # As in a blueprint.
    lengths: dict[str, str] = field(default_factory=dict)  # Each such input, and its sequences'.
    output_lengths: list[str] = field(default_factory=list)
    shortest: int = 1  # The graph pads a time axis to this, so that every window fits.
    frozen: list[str] = field(default_factory=list)
    original: dict[str, Any] = field(default_factory=dict)  # See original.py.
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Notes:
        given, defaults = json.loads(text), vars(cls())
        require(isinstance(given, dict), "Its dunnock metadata is damaged.")
        notes = cls(**{name: given.get(name, default) for name, default in defaults.items()})
        require(
            all(type(vars(notes)[n]) is type(defaults[n]) for n in set(defaults) - {"outputs"})
            and all(isinstance(name, str) for name in notes.lengths.values())
            and 0 < notes.shortest < 2**30,
            "Its dunnock metadata is damaged.",
        )
        return notes

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self))
