"""Which graphs can be streamed: those whose result on the steps so far is never revised."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

from dunnock.graph.node import Graph, Node, depends_on
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import Array, Steps, Type
from dunnock.ops import attention, leaves, sequences
from dunnock.ops.match import operands_of, scalar_value
from dunnock.ops.scan import Scan
from dunnock.ops.tensor import Tensor

_INTEGER = Type("int32", ())
_DIFFERENT_LENGTHS = (
    "This model has sequences of different lengths, so it can't be streamed. One that is "
    "only attended to or summarised can be given whole: model.stream(name=sequence)."
)


def require_causal(graph: Graph, memories: Container[Steps] = ()) -> None:
    """`memories` are the layouts that are known whole from the start."""

    def layouts(nodes: Iterable[Node]) -> set[Steps]:
        return {x.rows for x in nodes if isinstance(x.rows, Steps) and x.rows not in memories}

    given = layouts(graph.inputs)
    if not given:
        raise ValueError("Only a model with a sequence input can be streamed.")
    if len(given) > 1:
        raise ValueError(_DIFFERENT_LENGTHS)
    summaries = depends_on(graph, _is_summary)
    for node in graph.nodes:
        match op := node.op:
            case Scan(reverse=True):
                reason = "runs backwards through time"
            case sequences.StepWindows() if op.after:
                reason = "has a window along time with padding at the end"
            case sequences.TakeSteps() if not (_is_last_step(node) or upsampling(node)):
                reason = "reads steps other than the present one"
            case sequences.ScatterSteps() if (found := overlapping(node)) and not found.is_final:
                reason = (
                    "has a transposed convolution that gives steps before they are complete; "
                    "padding=(0, kernel - stride) cuts those"
                )
            case sequences.ScatterSteps() if not overlapping(node):
                reason = "works on whole sequences"
            case sequences.FoldSteps() | sequences.ScatterMaxSteps() | leaves.Count():
                reason = "works on whole sequences"
            case attention.WeightedSums(for_keys=True):
                reason = "takes a gradient through attention"
            case attention.PairOp(pairs) if _sees_later_steps(pairs, given):
                reason = "has attention that isn't causal"
            case _ if node in summaries and (isinstance(node.rows, Steps) or isinstance(op, Scan)):
                reason = "feeds the whole sequence back into its steps"
            case _ if node.is_partial:
                reason = "sums over the whole batch"
            case _:
                continue
        raise ValueError(f"This model looks ahead, so it can't be streamed: it {reason}.")
    if len({layout.source for layout in layouts(graph.nodes)}) > 1:
        raise ValueError(_DIFFERENT_LENGTHS)
    for scan in (node.op for node in graph.nodes if isinstance(node.op, Scan)):
        inside = (node.rows for node in scan.body.nodes if isinstance(node.rows, Pairs))
        if any(pairs.causal or pairs.keys not in memories for pairs in inside):
            raise ValueError(
                "This model can't be streamed: there, a cell attends only to the whole of a "
                "sequence that is given at the start, with model.stream(name=sequence)."
            )


def _sees_later_steps(pairs: Pairs, given: Iterable[Steps]) -> bool:
    streamed = isinstance(pairs.keys, Steps) and any(x.source == pairs.keys.source for x in given)
    return streamed and not (pairs.causal and pairs.keys == pairs.queries)


def upsampling(node: Node) -> int | None:
    """How many times a `TakeSteps` repeats each step, if it is nearest-neighbour upsampling."""
    (x, times), longer = node.inputs, node.rows
    if not isinstance(x.rows, Steps) or not isinstance(longer, Steps):
        return None
    found = operands_of(times, lambda factor: leaves.Times(longer)() // factor, _INTEGER)
    factor = (found and scalar_value(found[0])) or 0
    return factor if factor > 0 and longer == x.rows.resized(factor, 0, 1) else None


@dataclass(frozen=True)
class Overlap:
    """Step `t` adds a window at `t * stride + offsets`, and `n` steps give `n * stride + extra`."""

    stride: int
    offsets: Array
    extra: int

    @property
    def is_final(self) -> bool:
        """Whether the steps given so far are complete, so that no later window adds to them."""
        return bool(self.offsets.min() >= self.extra)

    @property
    def overhang(self) -> int:
        """How many steps past the end of the output the last window reaches."""
        return max(int(self.offsets.max()) + 1 - self.stride - self.extra, 0)


def overlapping(node: Node) -> Overlap | None:
    """A `ScatterSteps` as a transposed convolution's overlap-add, if it is one."""
    times, layout = node.inputs[1], node.rows
    if not isinstance(rows := times.rows, Steps) or not isinstance(layout, Steps):
        return None

    def window_times(stride: Tensor, offsets: Tensor) -> Tensor:
        starts = leaves.Times(rows)()[:, None] * stride
        return (starts.astype("int64") + offsets.astype("int64")).astype("int32")

    match operands_of(times, window_times, _INTEGER, Type("int32", (times.type.row_size,))):
        case [step, Node(op=leaves.Constant() as offsets)] if stride := scalar_value(step):
            extra = _total_offset(layout) - _total_offset(rows)
            if stride > 0 and layout == rows.resized(stride, extra, 1):
                return Overlap(stride, offsets.array, extra)
    return None


def _total_offset(layout: Steps) -> int:
    """A layout's resizing may have been merged with the one before, but their offsets add up."""
    return sum(offset for _, offset, _ in layout.resizes)


def _is_summary(node: Node) -> bool:
    """Whether it summarises the steps so far. It can be an output, but no step may read it."""
    if isinstance(node.op, sequences.TakeSteps):
        return not upsampling(node)
    return isinstance(node.op, leaves.Lengths | sequences.ReduceSteps)


def _is_last_step(node: Node) -> bool:
    return bool(operands_of(node, sequences.last_step, node.inputs[0].type))
