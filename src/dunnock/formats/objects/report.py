"""What `Model.export` returns."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.graph.printing import table


@dataclass(frozen=True, repr=False)
class ExportReport:
    """The `files` that `export` wrote, and the memory that their code needs.

    `flash_bytes` is the code and the weights. `scratch_bytes` is for `predict` on one row, and
    `state_bytes` for one stream. `stack_bytes` bounds any call's stack; it is `None` in a frozen or
    embedded Python. `why_no_streaming` is `None` if there are streaming functions.
    """

    files: tuple[str, ...]
    flash_bytes: int
    scratch_bytes: int
    state_bytes: int
    stack_bytes: int | None
    why_no_streaming: str | None

    def __repr__(self) -> str:
        sizes = {
            "Flash (code and weights)": self.flash_bytes,
            "Scratch, for one row": self.scratch_bytes,
            "State, for one stream": self.state_bytes,
            "Stack, at most": self.stack_bytes,
        }
        rows = [(what, f"{size:,}") for what, size in sizes.items() if size is not None]
        lines = [f"Wrote {' and '.join(self.files)}.", table([("Memory", "Bytes"), *rows], left=1)]
        if self.why_no_streaming:
            lines.append(f"There are no streaming functions. {self.why_no_streaming}")
        return "\n".join(lines)
