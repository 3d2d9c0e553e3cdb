"""Which nodes share a kernel, which are stored, and in what order the kernels run.

Every node gets the earliest time at which its operands are ready. An elementwise result stays in
registers, so its users get the same time; any other goes through memory, and its users the next.
Connected nodes of one time and one shape become one kernel.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from dunnock.compiler.costs import cost, function_name, is_cheap, wide_operands
from dunnock.compiler.passes.lowered import Loop, PutRows, Repeat, TakeRows
from dunnock.compiler.passes.matrices import Eliminate
from dunnock.compiler.passes.simplify import column_letter, own_letters
from dunnock.compiler.plan import Time
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Shape
from dunnock.ops.elementwise import Cast, Pointwise
from dunnock.ops.fused_attention import Attend
from dunnock.ops.indexing import Scatter, Take
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.quantization import RoundToByte
from dunnock.ops.reductions import Reduce
from dunnock.ops.scan import Result
from dunnock.ops.shapes import Concatenate
from dunnock.ops.sparse import FirstPlaces
from dunnock.ops.updates import SetRows
from dunnock.ops.windows import Fold

# These compute each element independently, so they can be inlined into their users.
Producer = Pointwise | Take | TakeRows
# These read each element of their first operand once, so producers can be inlined into them.
Consumer = Reduce | Fold | Scatter | PutRows | SetRows

# LLVM's time grows faster than a kernel's length, so a longer chain of operations is cut.
_LONGEST_CHAIN = 48


@dataclass(eq=False)
class Group:
    """One kernel: it computes `members` and writes those of them that are `stored`."""

    time: Time
    stored: list[Node]
    members: set[Node] = field(default_factory=set)
    matmul: Node | None = None


def domain(node: Node) -> Shape:
    """The shape that a node's kernel loops over."""
    return node.inputs[0].shape if isinstance(node.op, Consumer) else node.shape


def left_operand(matmul: Node) -> int:
    """Which operand is the kernel's left one: that which supplies the rows of a register tile."""
    assert isinstance(matmul.op, Contract)
    column = str(column_letter(matmul.op, *matmul.inputs))
    if column in matmul.op.left and column in matmul.op.right:
        return int(not own_letters(matmul.op, *matmul.inputs)[0])
    return int(column in matmul.op.left)


def fuse(graph: Graph, last: list[Node], policy: Policy) -> list[Group]:
    """The graph's kernels in order. The updates in `last` are stored after everything else."""
    cuts = _cuts(graph)
    times, ready = _earliest_times(graph, last, cuts)
    stored, homes = _choose_stored(graph, times, cuts)
    variables = {value: leaf for leaf, value in graph.updates}
    alike: dict[tuple[Time, Shape], list[Node]] = defaultdict(list)
    groups = []
    for node in graph.nodes:
        if isinstance(node.op, Contract | Loop | Repeat | Attend | FirstPlaces | Eliminate):
            looked_up = {x for x in node.inputs if _fuses(node, x)}
            groups.append(Group(times[node], [node], {node, *looked_up}, node))
        elif node in stored:
            alike[min(homes[node]), domain(node)].append(node)
    for (time, _), nodes in alike.items():
        groups += _connected(time, nodes, homes, variables)
    groups = _fuse_epilogues(graph, groups, set(last), ready, policy)
    return sorted(groups, key=lambda group: group.time)


def _fuses(user: Node, operand: Node) -> bool:
    """Whether `user` can take `operand` from a register."""
    if not isinstance(operand.op, Producer) or isinstance(user.op, SetRows):
        return False
    if isinstance(operand.op, RoundToByte) and isinstance(user.op, Cast):
        return False  # Storing the bytes is cheaper than storing what they were computed from.
    if isinstance(user.op, Contract):  # Implicit im2col: the windows are too large to store.
        windows = isinstance(operand.op, TakeRows) and bool(operand.op.window)
        return windows and user.inputs[1 - left_operand(user)] is not operand
    return isinstance(user.op, Pointwise) or (
        isinstance(user.op, Consumer) and operand not in user.inputs[1:]
    )


def _cuts(graph: Graph) -> set[Node]:
    """The nodes that are stored only because a long chain of fused operations ends at them."""
    lengths: dict[Node, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Producer):
            before = (lengths[each] % _LONGEST_CHAIN for each in node.inputs if _fuses(node, each))
            lengths[node] = 1 + max(before, default=0)
    return {node for node, length in lengths.items() if length == _LONGEST_CHAIN}


def _earliest_times(
    graph: Graph, last: list[Node], cuts: set[Node]
) -> tuple[dict[Node, Time], dict[Node, Time]]:
    """When each node is computed, and when it can be read from memory."""
    times: dict[Node, Time] = {}
    ready: dict[Node, Time] = {}
    reduced_axes: dict[tuple[Time, Shape], tuple[int, ...]] = {}
    for node in graph.nodes:
        waits = (times[x] if _fuses(node, x) and x not in cuts else ready[x] for x in node.inputs)
        time = max(waits, default=Time(0, 0))
        if not node.inputs or isinstance(node.op, View | Concatenate | Result):
            times[node] = ready[node] = time  # No kernel: it is ready when its memory is.
            continue
        # A repeat has stages of its own, so all the threads meet before it.
        on_rows = any(each.rows for each in node.inputs) and not isinstance(node.op, Repeat)
        if time.is_on_rows != on_rows:
            time = Time(time.stage + 1, 0)
        if isinstance(node.op, Reduce):  # One kernel reduces along one set of axes.
            while reduced_axes.setdefault((time, domain(node)), node.op.axes) != node.op.axes:
                time = time.later()
        times[node] = time
        ready[node] = Time(time.stage + 1, 0) if node.is_partial else time.later()

    # Delay the pieces of a concatenation: writing one early would extend the buffer's live range.
    for node in reversed(graph.nodes):
        users = graph.users[node]
        if len(users) == 1 and isinstance(users[0].op, Concatenate) and node not in graph.outputs:
            whole = times[users[0]]
            if isinstance(node.op, Concatenate):
                times[node] = whole
            elif isinstance(node.op, Producer) and whole.is_on_rows == times[node].is_on_rows:
                times[node] = max(times[node], Time(whole.stage, whole.depth - 1))

    end = max(ready.values(), default=Time(0, 0))
    latest = max((times[node] for node in last), default=end)
    for node in last:
        if isinstance(node.op, PutRows) and times[node] < latest and node.inputs[0].inputs:
            continue  # The kernel that computes these rows writes them, which saves a copy.
        on_rows = any(each.rows for each in node.inputs)
        times[node] = end if end.is_on_rows == on_rows else Time(end.stage + 1, 0)
    return times, ready


def _choose_stored(
    graph: Graph, times: dict[Node, Time], cuts: set[Node]
) -> tuple[set[Node], dict[Node, set[Time]]]:
    """The nodes that go to memory, and the times at which each node is computed."""
    stored: set[Node] = set()
    homes: dict[Node, set[Time]] = {}
    roots = {*graph.roots, *cuts}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Producer | Consumer):
            continue
        users = graph.users[node]
        if node in roots or not all(_fuses(user, node) for user in users):
            stored.add(node)
            homes[node] = {times[node]}
            continue
        homes[node] = set().union(*(homes.get(user, {times[user]}) for user in users))
        if len(homes[node]) > 1 and not is_cheap(node) and not isinstance(node.op, TakeRows):
            stored.add(node)
            homes[node] = {min(homes[node])}
    return stored, homes


def _connected(
    time: Time, nodes: list[Node], homes: dict[Node, set[Time]], variables: dict[Node, Node]
) -> list[Group]:
    """Kernels for `nodes`, in which two are together if they compute or read anything in common."""
    groups: dict[Group, set[Node]] = {}
    touching: dict[Node, Group] = {}
    for root in nodes:
        group = Group(time, [root])
        touched = {variables.get(root, root)}
        pending = [root]
        while pending:
            node = pending.pop()
            group.members.add(node)
            touched |= {node} | (
                wide_operands(node) if isinstance(node.op, Pointwise) else {node.inputs[0]}
            )
            inside = (each for each in node.inputs if _fuses(node, each) and time in homes[each])
            pending += [each for each in inside if each not in group.members]
        groups[group] = touched
        # Union by size, so that no node is moved more than log n times.
        linked = [group, *{touching[node]: None for node in touched if node in touching}]
        largest = max(linked, key=lambda each: len(groups[each]))
        touching |= dict.fromkeys(touched, largest)
        for other in linked:
            if other is not largest:
                largest.stored += other.stored
                largest.members |= other.members
                groups[largest] |= groups[other]
                touching |= dict.fromkeys(groups.pop(other), largest)
    order = {node: number for number, node in enumerate(nodes)}
    for group in groups:  # Sets of nodes have no fixed order, and the code must.
        group.stored.sort(key=order.__getitem__)
    return sorted(groups, key=lambda group: order[group.stored[-1]])


def _fuse_epilogues(
    graph: Graph, groups: list[Group], last: set[Node], ready: dict[Node, Time], policy: Policy
) -> list[Group]:
    """Fuse a matmul with the kernel that is its only user or, if the policy allows, its first."""
    kernels: dict[Node, list[Group]] = defaultdict(list)
    for group in groups:
        for member in group.members:
            kernels[member].append(group)

    def fuses_with_user(group: Group, matmul: Node) -> bool:
        users = {each: None for user in graph.users[matmul] for each in kernels[user] or [group]}
        alone = len(users) == 1 and matmul not in graph.outputs
        for user in users if alone or policy.fuses_widely else ():
            if user.matmul or not last.isdisjoint(user.stored):
                continue
            needs = {x for member in user.members for x in member.inputs} - user.members - {matmul}
            in_time = alone or all(ready[each] <= group.time for each in needs)
            if in_time and _fits_epilogue(matmul, user, policy):
                user.matmul = matmul
                user.members |= group.members
                if not alone:  # Store the bare product too, at its original time, for the others.
                    user.time, user.stored = group.time, [*user.stored, matmul]
                return True
        return False

    def is_matmul(node: Node) -> bool:
        return isinstance(node.op, Contract) and not node.is_partial

    return [x for x in groups if not (is_matmul(x.stored[0]) and fuses_with_user(x, x.stored[0]))]


def _fits_epilogue(matmul: Node, group: Group, policy: Policy) -> bool:
    first, *others = (member.op for member in group.members)
    if not others and (isinstance(first, Fold) or (isinstance(first, PutRows) and first.window)):
        return True  # Folding windows is linear, so it can take partial sums too.

    def fits(member: Node) -> bool:
        if isinstance(member.op, Reduce):
            return policy.fuses_widely and member.shape[-1] == matmul.shape[-1] != 1
        if isinstance(member.op, TakeRows):
            return matmul not in member.inputs
        return isinstance(member.op, Pointwise)

    length = sum(cost(function_name(member)) for member in group.members)
    return all(map(fits, group.members)) and length <= policy.longest_epilogue(matmul)
