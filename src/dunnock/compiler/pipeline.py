"""The passes that lower a graph, in order."""

from __future__ import annotations

from dunnock.compiler.passes.addressing import address_steps
from dunnock.compiler.passes.attention import fuse_attention
from dunnock.compiler.passes.checks import gather_checks
from dunnock.compiler.passes.loops import build_time_loops
from dunnock.compiler.passes.precision import choose_precision, widen_scatters
from dunnock.compiler.passes.repeats import build_repeats
from dunnock.compiler.passes.simplify import simplify
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph
from dunnock.ops.control import Check
from dunnock.ops.scan_bodies import open_scans


def lower(graph: Graph, policy: Policy) -> tuple[Graph, list[Check]]:
    """The optimised graph, whose first output is the fault code, and the checks that it numbers."""
    graph = open_scans(build_repeats(graph, lambda body: lower(body, policy)))
    graph = widen_scatters(graph) if policy.has_float64 else graph
    graph, checks = gather_checks(graph)
    graph = policy.choose_algorithms(choose_precision(graph, policy.has_bfloat16))
    graph = policy.lower_integer_products(simplify(address_steps(graph)))
    graph = build_time_loops(fuse_attention(graph), policy)
    return policy.pack_weights(graph), checks
