"""The JavaScript wrapper of a WebAssembly export: the model's sizes as JSON, then `module.mjs`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from dunnock.formats.objects.library import SIGNATURE, Library

_UNMEASURED_STACK_BYTES = 2**20


def module(library: Library, file: str, file_bytes: int, stack_bytes: int | None) -> str:
    arrays = [
        {
            "name": each.name or each.numbered,
            "numbered": each.numbered,
            "dtype": each.node.dtype,
            "shape": each.node.type.row_shape,
            "per": "step" if each.has_steps else "sample" if each.node.rows else "call",
        }
        for each in library.parameters
    ]
    inputs = sum(each.is_input for each in library.parameters)
    facts = {
        "name": library.name,
        "file": file,
        "fileBytes": file_bytes,
        "inputs": arrays[:inputs],
        "outputs": arrays[inputs:],
        "functions": len(library.module.functions),
        "stackTop": library.module.data_bytes + (stack_bytes or _UNMEASURED_STACK_BYTES),
        "scratch": dataclasses.asdict(library.scratch),
        "processScratch": dataclasses.asdict(library.process_scratch),
        "whyNoStreaming": library.why_no_streaming,
    }
    code = Path(__file__).with_name("module.mjs").read_text("utf-8")
    return f"// {SIGNATURE}\nconst MODEL = {json.dumps(facts)};\n\n{code}"
