"""What a trace assumed of a length, in order to give a slice's size as a formula.

A slice clamps its bounds to the axis, but `torch.export` writes the size of `x[:, 2:-2]` as
`length - 4`, and that of `x[:, :5]` as 5. Our own slices clamp too, so the assumption matters only
where the module reads such a size. Checking it everywhere would keep causal models from streaming.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dunnock.formats.pytorch.programs import Program, op_name
from dunnock.formats.pytorch.state import torch

END = 2**63 - 1  # The bound of a slice that runs to the end of its axis.
_SIZE_READ = "dunnock_size_read"  # In the `meta` of a node.


def slice_conditions(program: Program, branches: Sequence[Any]) -> Iterator[Any]:
    """SymPy conditions, under which each slice whose size may have been read has that size."""
    numbers = [node.meta.get("val") for node in program.nodes]
    formulas = [*branches, *(n.node.expr for n in numbers if isinstance(n, torch.SymInt))]
    read = {symbol for formula in formulas for symbol in formula.free_symbols}
    live, padded = set(program.nodes), set(_padded_extents(program))
    graph = program.exported.graph
    measured = _measured(graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        x, dim, start, end = _arguments(*_values(node.args))
        extent, size = x.shape[dim], node.meta["val"].shape[dim]
        # Padding leaves an empty sequence of ours empty, where PyTorch gives it steps.
        is_padded = _formula(size) in padded and _formula(size) != _formula(extent)
        if node in live:
            is_read = isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols & read
        else:  # Its size may have become a constant, which leaves no sign in the graph.
            is_read = node in measured
        if is_read or (is_padded and node in live):
            tests = [*_clamping_tests(extent, start, end), *([size > 0] if is_padded else [])]
            found = {_as_traced(test) for test in tests if isinstance(test, torch.SymBool)}
            found.discard(_formula(extent >= 0))  # True of any axis, whatever its formula is.
            yield from sorted(found, key=str)


def note_size_read(x: Any) -> None:
    """Mark the node of a tensor that is being traced, when the module asks for its size."""
    proxies = torch.fx.experimental.proxy_tensor
    mode = proxies.get_proxy_mode()
    if mode and (slot := proxies.get_proxy_slot(x, mode.tracer, None)):
        slot.proxy.node.meta[_SIZE_READ] = True


def _measured(graph: Any) -> set[Any]:
    """The nodes whose sizes were read, and those that they were computed from."""
    found: set[Any] = set()
    for node in reversed(graph.nodes):
        if node.meta.get(_SIZE_READ) or not found.isdisjoint(node.users):
            found.add(node)
    return found


def _clamping_tests(extent: Any, start: Any, end: Any) -> Iterator[Any]:
    """The comparisons that decide where a slice's bounds fall."""
    bounds = []
    for bound in (0 if start is None else start, END if end is None else end):
        if isinstance(bound, int) and bound >= END:
            bound = extent
        yield bound >= 0
        bounds.append(bound if _in_example(bound >= 0) else bound + extent)
        yield from (bounds[-1] >= 0, extent >= bounds[-1])
    yield bounds[1] >= bounds[0]


def _padded_extents(program: Program) -> Iterator[Any]:
    for node in program.nodes:
        if op_name(node) in ("pad", "constant_pad_nd"):
            x, margins = _values(node.args[:2])
            extents = zip(reversed(x.shape), margins[::2], margins[1::2], strict=False)
            yield from (_formula(n) for n, *sides in extents if sides != [0, 0])


def _arguments(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return x, dim, start, end


def _values(arguments: Any) -> Any:
    return torch.fx.node.map_arg(arguments, lambda node: node.meta["val"])


def _formula(n: Any) -> Any:
    return n.node.expr if isinstance(n, torch.SymInt | torch.SymBool) else n


def _in_example(test: Any) -> bool:
    return bool(test.node.hint if isinstance(test, torch.SymBool) else test)


def _as_traced(test: Any) -> Any:
    return test.node.expr if _in_example(test) else ~test.node.expr
