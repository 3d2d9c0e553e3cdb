"""Lets the host queue a step before it knows whether the last one failed."""

from __future__ import annotations

import enum

from dunnock.compiler.cuda.batch_tables import PersistentScalar
from dunnock.graph.node import Graph, Node, Placeholder, made_for
from dunnock.graph.types import Type
from dunnock.ops.arithmetic import where
from dunnock.ops.tensor import Tensor

LAST_FAULT = PersistentScalar("the last call's fault code")
SKIPPED = 2**30  # The fault code of a call that was cancelled, or queued behind one that failed.


class QueueMode(enum.IntEnum):
    """A call's last argument, which says whether to skip its updates."""

    FIRST = 0  # Run, whatever happened to the last call.
    BEHIND = 1  # Change nothing if the last call failed.
    CANCELLED = 2


@made_for("checks")
def with_queue_mode(graph: Graph) -> Graph:
    """A lowered graph that also takes a `QueueMode`, and leaves its fault code in `LAST_FAULT`."""
    mode, last = Tensor(Node(Placeholder(Type("int32", ())))), Tensor(Node(LAST_FAULT))
    if not graph.updates:
        return Graph((*graph.inputs, mode.node), graph.outputs)
    skips = (mode == int(QueueMode.CANCELLED)) | ((mode == int(QueueMode.BEHIND)) & (last > 0))
    fault = where(skips, SKIPPED, Tensor(graph.outputs[0])).astype("int32")
    updates = (*graph.updates, (last.node, fault.node))
    return Graph((*graph.inputs, mode.node), (fault.node, *graph.outputs[1:]), updates)
